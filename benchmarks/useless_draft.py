"""What a draft that is never right costs under `auto`, from a cold start."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import dflash_gguf as dg
from dflash_gguf.runtime.measure.sample_prompts import PROMPTS
from turns import report, take_turns

# Sampled prose repeats little, so the lookup cannot hide the cost.
PROSE = [*PROMPTS["explanation"], *PROMPTS["advice"], *PROMPTS["writing"]]
OPTIONS = {"max_tokens": 256, "temperature": 1.0, "top_k": 100, "seed": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path, help="an untrained draft: see generated.py")
    parser.add_argument("--prompts", type=int, default=9)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    def start(draft: Path | str, prompt: str) -> Iterator[dg.Chunk]:
        engine = dg.Engine(args.target, draft, context=512, threads=args.threads)
        return engine.stream(f"{prompt} Answer at length, in several paragraphs.", **OPTIONS)

    contenders = {"no draft": partial(start, "none"), "useless draft": partial(start, args.draft)}
    records = take_turns(contenders, PROSE[: args.prompts])
    report(records, "no draft")
    print("tokens:", [len(result.tokens) for result in records["no draft"].results])


if __name__ == "__main__":
    main()
