"""What guessing gains over plain decoding, with any proposer, and what `auto`'s tricks add."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import dflash_gguf as dg
from dflash_gguf.runtime.engine_core import EngineCore
from dflash_gguf.runtime.options import EngineArgs, Request, Width
from dflash_gguf.runtime.proposers.dflash.proposer import DFlash
from dflash_gguf.runtime.proposers.protocol import DraftBudget, Proposal, Proposer
from dflash_gguf.runtime.sequence import Sequence
from simulated import Simulated
from turns import Start, report, take_turns
from workloads import WORKLOADS

TRICKS = ("lookup", "trimmed-head")
CONTEXT = 1024


class NoLookup(Proposer):
    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        return Proposal(dict.fromkeys(sequences, lambda _: []))


def leave_out(engine: EngineCore, trick: str | None) -> None:
    scheduler = engine.scheduler
    if trick == "lookup":
        scheduler.lookup = NoLookup()
    elif trick == "trimmed-head" and isinstance(scheduler.draft, DFlash):
        scheduler.draft.model.can_trim_head = False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path, nargs="?")
    parser.add_argument("--workload", choices=WORKLOADS, default="mixed")
    parser.add_argument("--prompts", type=int, help="use only the first so many")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--widths", type=int, nargs="+", default=())
    parser.add_argument("--without", choices=TRICKS, nargs="+", default=())
    parser.add_argument(
        "--simulate", type=float, metavar="TOKENS", help="script the draft to so many a full block"
    )
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    setup = {"context": CONTEXT, "threads": args.threads}
    plain = dg.Engine(args.target, width=1, **setup)

    @functools.cache
    def answer(prompt: str) -> list[int]:
        return plain.generate(prompt, max_tokens=args.max_tokens).tokens

    def contender(width: Width, trick: str | None = None) -> Start:
        engine = EngineCore(EngineArgs(args.target, args.draft, width=width, **setup))
        simulated = Simulated(engine, args.simulate) if args.simulate else None
        leave_out(engine, trick)

        def start(prompt: str) -> Iterator[dg.Chunk]:
            if simulated:
                simulated.answer = answer(prompt)
            return engine.stream(Request(prompt, max_tokens=args.max_tokens))

        return start

    contenders: dict[str, Start] = {
        "plain": functools.partial(plain.stream, max_tokens=args.max_tokens),
        "auto": contender("auto"),
        **{f"width {width}": contender(width) for width in args.widths},
        **{f"auto without {trick}": contender("auto", trick) for trick in args.without},
    }
    records = take_turns(contenders, WORKLOADS[args.workload][: args.prompts])
    report(records, "plain")
    if len(records) > 2:
        report(records, "auto")


if __name__ == "__main__":
    main()
