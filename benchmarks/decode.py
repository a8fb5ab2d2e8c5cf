"""Speed by task: the draft against plain decoding, the lookup alone and each peer."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import dflash_gguf as dg
import peers
import workloads
from dflash_gguf.runtime.engine_core import EngineCore
from dflash_gguf.runtime.options import EngineArgs, Request, Width
from dflash_gguf.runtime.text.job import prepare
from dflash_gguf.runtime.text.sampling import default_sampling
from interleave import bar_chart, print_table
from turns import side_by_side

CONTEXT = 2048
PLAIN, LOOKUP, DRAFT = "plain", "the lookup", "the draft"


@dataclass(frozen=True)
class Answer:
    task: str
    # To the first token, and from there to the last.
    waiting: float
    decoding: float
    decoded: int
    tokens: list[int] = field(default_factory=list)
    rounds: int = 0


def speed(answers: list[Answer]) -> float:
    """All decoded tokens over all decoding time."""
    return sum(a.decoded for a in answers) / sum(a.decoding for a in answers)


def whole_speed(answers: list[Answer]) -> float:
    """The same with the time to the first token."""
    return sum(a.decoded + 1 for a in answers) / sum(a.waiting + a.decoding for a in answers)


def compare(title: str, name: str, answers: dict[str, list[Answer]]) -> dict[str, list[float]]:
    """Print the speed of `name` over each rival's, and return the ratios of decoding by task."""
    own = answers[name]
    tasks = ["all", *dict.fromkeys(answer.task for answer in own)]

    def of(task: str, some: list[Answer]) -> list[Answer]:
        return [answer for answer in some if task in ("all", answer.task)]

    by_task = {}
    for what, measure in (("Whole answers", whole_speed), ("Decoding", speed)):
        rows = []
        for rival, other in answers.items():
            by_task[rival] = [measure(of(task, own)) / measure(of(task, other)) for task in tasks]
            pairs = zip(own, other, strict=True)
            each = [measure([a]) / measure([b]) for a, b in pairs if a.decoded and b.decoded]
            rows.append([rival, measure(other), *by_task[rival], min(each), max(each)])
        print_table(
            [f"{what}, {title}: {name} over", "its tokens/s", *tasks, "worst prompt", "best"], rows
        )
    return by_task


def report(title: str, answers: dict[str, list[Answer]]) -> dict[str, list[float]]:
    """The kernels' share of the speed if a peer ran without guessing, and then the draft's."""
    if plain_peers := {name: answers[name] for name in answers if name.endswith(f", {PLAIN}")}:
        compare(title, PLAIN, {PLAIN: answers[PLAIN]} | plain_peers)
    by_task, own = compare(title, DRAFT, answers), answers[DRAFT]
    same = sum(a.tokens == b.tokens for a, b in zip(own, answers[PLAIN], strict=True))
    decoded, rounds = sum(a.decoded for a in own), sum(a.rounds for a in own)
    print(f"{decoded / rounds:.2f} tokens a round; plain decoding's text on {same} of {len(own)}\n")
    return by_task


def start(engine: EngineCore, request: Request) -> Iterator[dg.Chunk]:
    """The target has a prompt already when it is to sample. The draft must read it again."""
    if (draft := engine.scheduler.draft) and request.temperature:
        draft.rewind(engine.target.slots[0], 0)
    return engine.stream(request)


def _setting(width: int, widths: list[int]) -> str:
    if width == 1:
        return f", {PLAIN}"
    return f", width {width}" if len(set(widths) - {1}) > 1 else ", guessing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_arguments(parser)
    workloads.add_arguments(parser, 36)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--sampled", action="store_true", help="also at the server's sampling")
    parser.add_argument("--no-lookup", action="store_true", help="leave that contender out")
    parser.add_argument("--no-thinking", action="store_true")
    parser.add_argument("--peer-widths", type=int, nargs="+", default=(1, 2, 3, 4))
    args = parser.parse_args()
    options: dict[str, Any] = {"max_tokens": args.max_tokens}
    if args.no_thinking:
        options["reasoning_effort"] = "none"

    with ExitStack() as stack:

        def engine(draft: str, width: Width) -> EngineCore:
            setup = {"width": width, "context": CONTEXT, "threads": args.threads}
            return stack.enter_context(EngineCore(EngineArgs(args.target, draft, **setup)))

        ours = {PLAIN: engine("none", 1), DRAFT: engine(args.draft, "auto")}
        if not args.no_lookup:
            ours[LOOKUP] = engine("none", "auto")
        servers = {
            peer.name + _setting(width, args.peer_widths): stack.enter_context(
                peers.serve(peer, args.target, args.draft, args.threads, width, CONTEXT)
            )
            for peer in peers.from_arguments(args)
            for width in args.peer_widths
        }
        target = ours[PLAIN].target
        modes = {"greedy": {}, **({"sampled": default_sampling(target)} if args.sampled else {})}
        answers: dict[str, dict[str, list[Answer]]] = {mode: defaultdict(list) for mode in modes}
        for seed, prompt in enumerate(workloads.from_arguments(args)):
            # Each engine reads a prompt once, and that time counts for both of its answers.
            waiting: dict[str, float] = {}
            for mode, sampling in modes.items():
                request = Request(prompt.prompt, seed=seed, **options, **sampling)
                turns = side_by_side({name: start(core, request) for name, core in ours.items()})
                for name, turn in turns.items():
                    tokens, rounds = turn.result.tokens, len(turn.result.stats.round_lengths)
                    times = waiting.setdefault(name, turn.waiting), turn.decoding
                    answers[mode][name].append(
                        Answer(prompt.task, *times, len(tokens) - 1, tokens, rounds)
                    )
            for name, server in servers.items():
                started = time.perf_counter()
                timings = server.timings(prepare(target, request).prompt, args.max_tokens)
                decoding, whole = timings["predicted_ms"] / 1000, time.perf_counter() - started
                answer = Answer(prompt.task, whole - decoding, decoding, timings["predicted_n"] - 1)
                answers["greedy"][name].append(answer)
            so_far = [f"{speed(of[DRAFT]) / speed(of[PLAIN]):.3f}" for of in answers.values()]
            print(f"after {seed + 1} prompts:", *so_far, file=sys.stderr)

    by_task = {mode: report(mode, answers[mode]) for mode in modes}["greedy"]
    if args.plot:
        tasks = ["all", *dict.fromkeys(answer.task for answer in answers["greedy"][DRAFT])]
        bars = {
            name: [plain / own for plain, own in zip(by_task[PLAIN], ratios, strict=True)]
            for name, ratios in by_task.items()
            if name != PLAIN
        }
        bar_chart(args.plot, "Decoding speed over our plain decoding", tasks, bars)


if __name__ == "__main__":
    main()
