"""Plain decoding, whole rounds and prompts on real models' shapes, against ik_llama.cpp.

Targets and drafts are untrained (see generated.py), so every token is one round.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

import dflash_gguf as dg
import peers
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.formats.target.memory import bytes_of_one_row, cache_sizes
from generated import SHAPES, write_draft
from hardware import hardware_limits
from interleave import bar_chart, interleave, print_table, ratio

HEADLINE = (
    "qwen3-4b", "qwen3-4b:4096", "iq4_xs", "q3_k_m", "qwen3.5-4b", "qwen3-30b-a3b", "gpt-oss-20b"
)  # fmt: skip
WIDTHS = {"Plain": 1, "Round of 4": 4, "Round of 8": 8}
JOBS = (*WIDTHS, "Prompt")
ROUNDS = 6
PROMPT_LENGTH = 256
IK = "ik"
IK_DRAFT = "-md {draft} --spec-type dflash:n_max={guesses}"

Times = dict[str, list[float]]


@dataclass(frozen=True)
class Case:
    """A shape's files, and the tokens of context that its rounds follow."""

    target: Path
    draft: Path
    ik_draft: Path
    context: int

    @classmethod
    def prepare(cls, folder: Path, name: str) -> "Case":
        shape, _, context = name.partition(":")
        paths = [folder / f"{shape}{suffix}.gguf" for suffix in ("", "-draft", "-draft-ik")]
        if not paths[0].exists():
            SHAPES[shape].write(paths[0])
        for path, dialect in zip(paths[1:], ("llama.cpp", "ik"), strict=True):
            if not path.exists():
                write_draft(paths[0], path, layers=1, dialect=dialect)
        return cls(*paths, int(context or 128))

    def prompt(self, turn: int, fresh: int) -> list[int]:
        """Arbitrary tokens, of which the last `fresh` are this turn's own."""
        shared = random.Random(0).choices(range(300, 40000), k=max(self.context - 16, 0))
        own = random.Random(f"{turn} {fresh}").choices(range(300, 40000), k=fresh)
        return own if self.context < fresh else shared + own


def gap(times: list[float]) -> float:
    """The usual time between tokens."""
    return median(b - a for a, b in pairwise(times))


def our_round(engine: dg.Engine, case: Case, width: int, turn: int) -> float:
    prompt = case.prompt(turn * width, 16)
    stream = engine.stream(prompt, width=width, max_tokens=ROUNDS + 2 * width + 1)
    return gap([time.perf_counter() for _ in islice(stream, ROUNDS + 1)])


def ik_round(server: peers.Server, case: Case, width: int, turn: int) -> float:
    fields = {"cache_prompt": True, "speculative.n_max": width - 1}
    prompt = case.prompt(turn * width, 16)
    return gap(server.token_times(prompt, ROUNDS + 1, ROUNDS + 2 * width + 1, **fields))


def our_prompt(engine: dg.Engine, case: Case, turn: int) -> float:
    result = engine.generate(case.prompt(turn, PROMPT_LENGTH), max_tokens=1, width=1)
    return 1 / result.stats.prompt_tokens_per_second


def ik_prompt(server: peers.Server, case: Case, turn: int) -> float:
    timings = server.timings(case.prompt(turn, PROMPT_LENGTH), 1, cache_prompt=True)
    return float(timings["prompt_ms"] / timings["prompt_n"] / 1000)


def measure(
    case: Case, args: argparse.Namespace, bandwidth: Callable[[int], float]
) -> dict[str, Times]:
    """Seconds by job and contender. Plain decoding and prompts run without a draft."""
    context, results = case.context + 512, {}
    for draft, jobs in ((None, ("Plain", "Prompt")), (case.draft, ("Round of 4", "Round of 8"))):
        width = 8 if draft else 1
        with ExitStack() as stack:
            options = {"context": context, "threads": args.threads, "width": width}
            engines = {
                f"{kernels}, {cache}": stack.enter_context(
                    dg.Engine(case.target, draft, kernels=kernels, cache_type=cache, **options)
                )
                for kernels in args.kernels
                for cache in args.cache_types
            }
            servers = {
                f"{IK}, {cache}": stack.enter_context(
                    peers.serve(
                        ik(args, cache), case.target, case.ik_draft, args.threads, width, context
                    )
                )
                for cache in args.ik_cache_types
            }
            for job in jobs:
                if job == "Prompt":
                    ours, theirs, turns = our_prompt, ik_prompt, (args.turns + 1) // 2
                    given: tuple[object, ...] = (case,)
                else:
                    ours, theirs, turns = our_round, ik_round, args.turns
                    given = (case, WIDTHS[job])
                contenders = {name: partial(ours, e, *given) for name, e in engines.items()}
                contenders |= {name: partial(theirs, s, *given) for name, s in servers.items()}
                if job == "Plain":
                    # The first fills the context.
                    interleave(contenders, [0])
                    contenders["bandwidth"] = bandwidth
                seen = results[job] = interleave(contenders, range(1, turns + 1))
                seen[IK] = min((seen[name] for name in servers), key=median)
    return results


def ik(args: argparse.Namespace, cache: str) -> peers.Peer:
    """`cache` is one type, or that of the keys and that of the values with a slash between."""
    keys, _, values = cache.partition("/")
    return peers.Peer(IK, f"{args.ik} -ctk {keys} -ctv {values or keys}", IK_DRAFT)


def bandwidth_share(case: Case, plain: Times, name: str) -> str:
    """Only for an f16 cache."""
    if not name.endswith(" f16"):
        return ""
    file = read_target(case.target)
    per_token, state = cache_sizes(file)
    read = bytes_of_one_row(file) + 2 * per_token * case.context + 4 * state
    return f"{ratio([read / seconds for seconds in plain[name]], plain['bandwidth']):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated files are kept")
    parser.add_argument("--ik", required=True, help="the command of ik_llama.cpp's llama-server")
    parser.add_argument("--shapes", nargs="+", default=HEADLINE, help="NAME or NAME:CONTEXT")
    parser.add_argument("--kernels", nargs="+", default=["auto"], help="the first is charted")
    parser.add_argument("--cache-types", nargs="+", default=["f16"], help="the first is charted")
    parser.add_argument(
        "--ik-cache-types", nargs="+", default=["f16"], help="its fastest counts, for each job"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    bandwidth = hardware_limits(args.threads)["bytes"]
    bars: dict[str, list[float]] = {job: [] for job in JOBS}

    def rows() -> Iterator[list[object]]:
        for shape in args.shapes:
            case = Case.prepare(args.folder, shape)
            seen = measure(case, args, bandwidth)
            names = [name for name in seen["Prompt"] if name != IK]
            for job in JOBS:
                bars[job].append(ratio(seen[job][IK], seen[job][names[0]]))
            for name in names:
                ratios = [ratio(seen[job][IK], seen[job][name]) for job in JOBS]
                times = " ".join(f"{1000 * median(seen[job][name]):.3g}" for job in JOBS)
                yield [shape, name, *ratios, bandwidth_share(case, seen["Plain"], name), times]

    print_table(["Speed over ik's", "Kernels, cache", *JOBS, "Plain, of bandwidth", "ms"], rows())
    if args.plot:
        bar_chart(args.plot, "Speed over ik_llama.cpp's", args.shapes, bars)


if __name__ == "__main__":
    main()
