"""What an MTP head costs and could gain, on an untrained model: see generated.py.

The head is never right, so in the timed rounds every token is one round.
"""

import argparse
import random
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice, pairwise
from statistics import median
from unittest import mock

import peers
from dflash_gguf.runtime.engine_core import EngineCore
from dflash_gguf.runtime.options import EngineArgs, Request
from dflash_gguf.runtime.proposers.protocol import Proposal
from dflash_gguf.runtime.proposers.shortlist import Shortlist
from interleave import interleave, print_table, ratio
from shapes import ROUNDS, gap
from simulated import SimulatedHead
from turns import report, take_turns

WIDTH, CONTEXT = 4, 1024
WHOLE, TRIMMED = "ours, whole head", "ours, trimmed head"
# The share of its guesses that Qwen3.6-35B-A3B accepts with 1 to 4 a round, as reported with the
# change that brought MTP to llama.cpp.
ACCEPTED = (0.88, 0.82, 0.71, 0.64)


def prompt(turn: int, length: int) -> list[int]:
    return random.Random(f"{turn} {length}").choices(range(300, 40000), k=length)


def rates_by_depth() -> list[float]:
    """How often a guess is right if those before it are. Then the mean of the last two."""
    hits = [0.0, *(share * count for count, share in enumerate(ACCEPTED, 1))]
    reached = [1.0, *(after - before for before, after in pairwise(hits))]
    rates = [after / before for before, after in pairwise(reached)]
    return [*rates, sum(rates[-2:]) / 2]


def our_round(engine: EngineCore, trimmed: bool, turn: int) -> float:
    """Only `auto` trims the head, so for that a fixed width is handed a shortlist."""
    shortlist = Shortlist(engine.target.file.vocab_size) if trimmed else None
    with mock.patch.object(engine.scheduler.draft, "shortlist", lambda _: shortlist):
        request = Request(prompt(turn, 64), width=WIDTH, max_tokens=ROUNDS + 2 * WIDTH)
        with closing(engine.stream(request)) as stream:
            return gap([time.perf_counter() for _ in islice(stream, ROUNDS + 1)])


def peer_round(server: peers.Server, turn: int) -> float:
    return gap(
        server.token_times(prompt(turn, 64), ROUNDS + 1, ROUNDS + 2 * WIDTH, cache_prompt=True)
    )


def rounds(engine: EngineCore, args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        contenders = {
            name: partial(our_round, engine, name == TRIMMED) for name in (TRIMMED, WHOLE)
        }
        for peer in peers.from_arguments(args):
            serving = peers.serve(peer, args.target, args.target, args.threads, WIDTH, CONTEXT)
            contenders[peer.name] = partial(peer_round, stack.enter_context(serving))
        seen = interleave(contenders, range(args.turns))
    rows = []
    for name, times in seen.items():
        rows.append([name, 1000 * median(times)])
        for ours in (TRIMMED, WHOLE):
            worst = min(a / b for a, b in zip(times, seen[ours], strict=True))
            rows[-1] += [ratio(times, seen[ours]), worst]
    print_table(["Round of four", "ms", TRIMMED, "worst turn", WHOLE, "worst turn"], rows)


def prompts(engines: dict[str, EngineCore], turns: int) -> None:
    def seconds(engine: EngineCore, turn: int) -> float:
        started = time.perf_counter()
        engine.generate(Request(prompt(turn, 256), max_tokens=1))
        return time.perf_counter() - started

    seen = interleave({name: partial(seconds, e) for name, e in engines.items()}, range(turns))
    each = [a / b for a, b in zip(seen["head"], seen["plain"], strict=True)]
    print_table(
        ["A prompt's time over plain", "least", "most"], [[median(each), min(each), max(each)]]
    )


def simulated(engines: dict[str, EngineCore], turns: int, tokens: int) -> None:
    head, plain = SimulatedHead(engines["head"], rates_by_depth()), engines["plain"]
    # An untrained model repeats itself, which would flatter the lookup.
    engines["head"].scheduler.lookup.propose = lambda sequences, _: Proposal(
        dict.fromkeys(sequences, lambda _: [])
    )

    def start(name: str, given: list[int]) -> object:
        request = Request(given, max_tokens=tokens)
        if name == "head":
            head.answer = plain.generate(request).tokens
        return engines[name].stream(request)

    contenders = {name: partial(start, name) for name in engines}
    report(take_turns(contenders, [prompt(turn, 32) for turn in range(turns)]), "plain")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_arguments(parser, needs_draft=False)
    parser.set_defaults(draft_flags="--spec-type draft-mtp --spec-draft-n-max {guesses}")
    parser.add_argument("--jobs", nargs="+", default=["rounds", "prompts", "simulated"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    setup = {"context": CONTEXT, "threads": args.threads}
    with EngineCore(EngineArgs(args.target, **setup)) as engine:
        if "rounds" in args.jobs:
            rounds(engine, args)
        with EngineCore(EngineArgs(args.target, "none", width=1, **setup)) as plain:
            engines = {"plain": plain, "head": engine}
            if "prompts" in args.jobs:
                prompts(engines, args.turns)
            if "simulated" in args.jobs:
                simulated(engines, args.turns, args.max_tokens)


if __name__ == "__main__":
    main()
