"""Total tokens a second and time to the first token over HTTP, by the number of clients.

In a turn every client sends one greedy chat request at the same moment, and reads its stream.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import dflash_gguf as dg
import peers
import workloads
from interleave import interleave, print_table, ratio

OURS, LIBRARY = "dflash-gguf", "the library"
CONTEXT = 512
# Given a prompt and a limit, how many tokens came, and when the first did.
Client = Callable[[str, int], tuple[int, float]]


def over_http(server: peers.Server, prompt: str, max_tokens: int) -> tuple[int, float]:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    first = 0.0
    with server.post("/v1/chat/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if not first and any(c["delta"].get("content") for c in event["choices"]):
                    first = time.perf_counter()
    return event["usage"]["completion_tokens"], first


def in_process(engine: dg.Engine, prompt: str, max_tokens: int) -> tuple[int, float]:
    times = [time.perf_counter() for _ in engine.stream(prompt, max_tokens=max_tokens)]
    return len(times) - 1, times[0]


def start_all(args: argparse.Namespace, count: int, stack: ExitStack) -> dict[str, Client]:
    """Every contender, with a slot for each of `count` clients and at least the default four."""
    port, draft = peers.free_port(), args.draft and args.draft.resolve()
    command = [sys.executable, "-m", "dflash_gguf.cli", "serve", "--target", args.target.resolve()]
    command += ["--port", port, "--threads", args.threads, "--context", CONTEXT]
    command += ["--parallel", max(count, 4), *(["--draft", draft] if draft else [])]
    servers = {OURS: peers.running(list(map(str, command)), port)}
    mainline, *others = peers.from_arguments(args)
    # Its own default, and the faster one, which giving a number of slots would turn off.
    for peer in (replace(mainline, command=f"{mainline.command} --kv-unified"), *others):
        start = partial(peers.serve, peer, args.target, draft, args.threads)
        servers[peer.name] = start(1, CONTEXT, count)
        # ik drafts only with one slot, so its draft flags may be empty.
        if draft and peer.draft_flags:
            servers[f"{peer.name}, drafting"] = start(args.width, CONTEXT, count)
    clients: dict[str, Client] = {
        name: partial(over_http, stack.enter_context(server)) for name, server in servers.items()
    }
    if count == 1:
        engine = dg.Engine(args.target, draft, threads=args.threads, context=CONTEXT)
        clients[LIBRARY] = partial(in_process, stack.enter_context(engine))
    return clients


def measure(
    args: argparse.Namespace, count: int
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Each contender's speed in each turn, and its median seconds to a first token."""
    turns = max(args.requests // count, 2)
    texts = [task.prompt for task in workloads.from_arguments(args) if isinstance(task.prompt, str)]
    # Numbered once they come round again, so that no server has them cached.
    prompts = [
        f"{number}. " * (number >= len(texts)) + texts[number % len(texts)]
        for number in range(turns * count)
    ]
    with ExitStack() as stack, ThreadPoolExecutor(count) as pool:
        clients = start_all(args, count, stack)
        waits: dict[str, list[float]] = {name: [] for name in clients}

        def take_turn(name: str, turn: int) -> float:
            started, asked = time.perf_counter(), prompts[turn * count :][:count]
            answers = list(pool.map(clients[name], asked, [args.max_tokens] * count))
            waits[name] += [first - started for _, first in answers]
            return sum(tokens for tokens, _ in answers) / (time.perf_counter() - started)

        for client in clients.values():
            client("Count to ten.", 8)
        speeds = interleave({name: partial(take_turn, name) for name in clients}, range(turns))
    return speeds, {name: median(times) for name, times in waits.items()}


def chart(path: Path, panels: dict[str, dict[int, dict[str, float]]]) -> None:
    """A line for each server in each panel."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, (title, by_count) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name in by_count[max(by_count)]:
            axes.plot(list(by_count), [row[name] for row in by_count.values()], "o-", label=name)
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(by_count), map(str, by_count))
        axes.set(xlabel="clients", ylim=0, title=title)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_arguments(parser, needs_draft=False)
    workloads.add_arguments(parser, 24)
    parser.add_argument("--clients", type=int, nargs="+", default=(1, 2, 4, 8, 16))
    parser.add_argument("--requests", type=int, default=16, help="for each number of clients")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--width", type=int, default=4, help="the peers', with the draft")
    args = parser.parse_args()
    totals, waits = {}, {}
    for count in args.clients:
        speeds, waits[count] = measure(args, count)
        totals[count] = {name: median(turns) for name, turns in speeds.items()}
        rows = []
        for name, turns in speeds.items():
            by_turn = [ours / theirs for ours, theirs in zip(speeds[OURS], turns, strict=True)]
            ratios = ratio(speeds[OURS], turns), min(by_turn), max(by_turn)
            rows.append([name, totals[count][name], waits[count][name], *ratios])
        columns = ["tokens/s", "first token, s", "ours over it", "worst turn", "best turn"]
        print_table([f"{count} clients", *columns], rows)
    if args.plot:
        chart(args.plot, {"Tokens a second, in all": totals, "Seconds to the first token": waits})


if __name__ == "__main__":
    main()
