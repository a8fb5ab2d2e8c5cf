"""What each of `auto`'s tricks is worth: decoding speed with all of them over that without one."""

import argparse
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import dflash_gguf as dg
from dflash_gguf.runtime.lookup import Lookup
from dflash_gguf.runtime.pass_shapes import PassShapes
from dflash_gguf.runtime.sample_prompts import PROMPTS
from dflash_gguf.runtime.shortlist import Shortlist
from interleave import interleave, print_table, ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    def speed(engine: dg.Engine, change: AbstractContextManager[object], prompt: str) -> float:
        with change:
            return engine.generate(prompt, max_tokens=96).stats.decode_tokens_per_second

    # An engine for each, so that none plans with what another has learnt.
    engines = [dg.Engine(args.target, args.draft, threads=args.threads) for _ in range(5)]
    changes: dict[str, AbstractContextManager[object]] = {
        "nothing": nullcontext(),
        "branches": patch.object(engines[1]._experience, "leaves", 1),
        "lookup": patch.object(Lookup, "find", lambda *_: (0, 0)),
        "trimmed head": patch.object(Shortlist, "useful", False),
        "padding": patch.object(PassShapes, "fit", lambda _, rows: rows),
    }
    contenders = {
        name: partial(speed, engine, change)
        for engine, (name, change) in zip(engines, changes.items(), strict=True)
    }
    prompts = [text for texts in PROMPTS.values() for text in texts]
    speeds = interleave(contenders, prompts * 2)
    rows = [[name, median(seen), ratio(speeds["nothing"], seen)] for name, seen in speeds.items()]
    print_table(["left out", "tokens/s", "all / this"], rows)


if __name__ == "__main__":
    main()
