"""What a whole round costs at each width, plain decoding and prompt processing, against peers.

The draft must be untrained (see generated.py), so that every token is one round.
"""

import argparse
import os
import random
import time
from contextlib import ExitStack
from functools import partial
from itertools import islice, pairwise
from statistics import median

import dflash_gguf as dg
import peers
from interleave import bar_chart, interleave, print_table, ratio

WIDTHS = (1, 4, 8, 16)
ROUNDS = 8
PROMPT_LENGTH = 512
OURS = "dflash-gguf"


def prompt(turn: int, length: int) -> list[int]:
    """Arbitrary tokens: cost does not depend on them, and no engine can reuse a prefix."""
    return random.Random(turn * length).choices(range(300, 500), k=length)


def gap(times: list[float]) -> float:
    """The usual time between tokens, in milliseconds."""
    return 1000 * median(b - a for a, b in pairwise(times))


def our_round(engine: dg.Engine, width: int, turn: int) -> float:
    stream = engine.stream(prompt(turn, 64), width=width, max_tokens=ROUNDS + 2 * width + 1)
    return gap([time.perf_counter() for _ in islice(stream, ROUNDS + 1)])


def peer_round(server: peers.Server, width: int, turn: int) -> float:
    return gap(server.token_times(prompt(turn, 64), ROUNDS + 1, ROUNDS + 2 * width + 1))


def our_prompt(engine: dg.Engine, turn: int) -> float:
    stats = engine.generate(prompt(turn, PROMPT_LENGTH), max_tokens=1).stats
    return 1000 / stats.prompt_tokens_per_second


def peer_prompt(server: peers.Server, turn: int) -> float:
    timings = server.timings(prompt(turn, PROMPT_LENGTH), 1)
    return float(timings["prompt_ms"] / timings["prompt_n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_arguments(parser)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    args = parser.parse_args()
    others, turns = peers.from_arguments(args), range(1, args.turns + 1)
    results = {}
    for width in args.widths:
        with ExitStack() as stack:
            draft = args.draft if width > 1 else None
            engine = stack.enter_context(
                dg.Engine(args.target, draft, context=peers.CONTEXT, threads=args.threads)
            )
            servers = {
                peer.name: stack.enter_context(peers.serve(peer, args, width)) for peer in others
            }
            contenders = {OURS: partial(our_round, engine, width)}
            contenders |= {
                name: partial(peer_round, server, width) for name, server in servers.items()
            }
            results["plain token" if width == 1 else f"round, width {width}"] = interleave(
                contenders, turns
            )
            if width == 1:
                contenders = {OURS: partial(our_prompt, engine)}
                contenders |= {
                    name: partial(peer_prompt, server) for name, server in servers.items()
                }
                results["prompt token"] = interleave(contenders, turns[:3])
            memory = {name: peers.peak_memory(server.pid) for name, server in servers.items()}

    names = [peer.name for peer in others]
    rows = [
        [
            job,
            *(median(ms[name]) for name in (OURS, *names)),
            *(ratio(ms[name], ms[OURS]) for name in names),
        ]
        for job, ms in results.items()
    ]
    print_table(
        ["", *(f"{name}, ms" for name in (OURS, *names)), *(f"speed / {name}" for name in names)],
        rows,
    )
    memory[OURS] = peers.peak_memory(os.getpid())
    print_table(
        ["", "peak MiB", "/ llama.cpp"],
        [[name, round(peak), peak / memory[names[0]]] for name, peak in memory.items()],
    )
    if args.plot:
        bars = {
            name: [ratio(ms[names[0]], ms[name]) for ms in results.values()]
            for name in (OURS, *names[1:])
        }
        bar_chart(args.plot, f"Speed over llama.cpp's: {args.target.name}", list(results), bars)


if __name__ == "__main__":
    main()
