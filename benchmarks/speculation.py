"""What guessing gains over plain decoding, with any proposer, and what `auto`'s tricks add."""

import argparse
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import dflash_gguf as dg
import workloads
from dflash_gguf.runtime.engine_core import EngineCore
from dflash_gguf.runtime.options import EngineArgs, Prompt, Request, Width
from dflash_gguf.runtime.proposers.dflash.proposer import DFlash
from dflash_gguf.runtime.proposers.protocol import DraftBudget, Proposal, Proposer
from dflash_gguf.runtime.sequence import Sequence
from dflash_gguf.runtime.text.sampling import default_sampling
from simulated import Simulated
from turns import Start, report, take_turns

TRICKS = ("lookup", "trimmed-head", "noise")
CONTEXT = 2048


class NoLookup(Proposer):
    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        return Proposal(dict.fromkeys(sequences, lambda _: []))


def leave_out(engine: EngineCore, trick: str | None) -> None:
    scheduler = engine.scheduler
    if trick == "lookup":
        scheduler.lookup = NoLookup()
    elif trick == "trimmed-head" and isinstance(scheduler.draft, DFlash):
        scheduler.draft.model.can_trim_head = False
    elif trick == "noise":
        sources = scheduler.planner._sources
        scheduler.planner._sources = lambda *given: replace(sources(*given), noise=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path, nargs="?")
    workloads.add_arguments(parser, 24)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--widths", type=int, nargs="+", default=())
    parser.add_argument("--without", choices=TRICKS, nargs="+", default=())
    parser.add_argument(
        "--simulate", type=float, metavar="TOKENS", help="script the draft to so many a full block"
    )
    parser.add_argument("--sampled", action="store_true", help="at the server's sampling")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    setup = {"context": CONTEXT, "threads": args.threads}
    plain = EngineCore(EngineArgs(args.target, width=1, **setup))
    sampling = default_sampling(plain.target) if args.sampled else {}
    request = functools.partial(Request, max_tokens=args.max_tokens, seed=1, **sampling)

    def answer(prompt: Prompt) -> list[int]:
        return plain.generate(request(prompt)).tokens

    def contender(width: Width, trick: str | None = None) -> Start:
        engine = EngineCore(EngineArgs(args.target, args.draft, width=width, **setup))
        simulated = Simulated(engine, args.simulate) if args.simulate else None
        leave_out(engine, trick)

        def start(prompt: Prompt) -> Iterator[dg.Chunk]:
            if simulated:
                simulated.answer = answer(prompt)
            return engine.stream(request(prompt))

        return start

    contenders: dict[str, Start] = {
        "plain": lambda prompt: plain.stream(request(prompt)),
        "auto": contender("auto"),
        **{f"width {width}": contender(width) for width in args.widths},
        **{f"auto without {trick}": contender("auto", trick) for trick in args.without},
    }
    records = take_turns(contenders, [task.prompt for task in workloads.from_arguments(args)])
    report(records, "plain")
    if len(records) > 2:
        report(records, "auto")


if __name__ == "__main__":
    main()
