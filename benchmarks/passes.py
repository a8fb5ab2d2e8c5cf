"""One target pass by its number of rows: our kernels against ggml's, and against the hardware."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from dflash_gguf.formats.target.file import read_target
from dflash_gguf.runtime.loading.load import load_alone
from dflash_gguf.runtime.options import EngineConfig
from dflash_gguf.runtime.target.model import LanguageModel
from hardware import hardware_limits
from interleave import bar_chart, interleave, print_table, ratio

CONTEXT = 64


def load(path: Path, kernels: str, threads: int, context: int = CONTEXT) -> LanguageModel:
    """A model that has read `context` tokens."""
    config = EngineConfig(context=context + 256, threads=threads, kernels=kernels)
    model = load_alone(read_target(path), config)
    model.slots[0].expect_rewind(context)
    model.catch_up(model.slots[0], list(range(500, 500 + context)), context)
    return model


def milliseconds(model: LanguageModel, rows: int, _turn: int) -> float:
    tokens = [500 + 37 * row for row in range(rows)]
    slot = model.slots[0]
    context = len(slot.tokens)
    for _ in range(2):  # the first builds the graph
        start = time.perf_counter()
        list(model.feed(slot, tokens, rows))
        seconds = time.perf_counter() - start
        slot.rewind(context)
    return 1000 * seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 2, 4, 8, 16))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    file = read_target(args.target)
    contenders: dict[object, Callable[[int], float]] = {**hardware_limits(args.threads)}
    models = {kernels: load(args.target, kernels, args.threads) for kernels in ("auto", "ggml")}
    contenders |= {
        (kernels, rows): partial(milliseconds, model, rows)
        for rows in args.rows
        for kernels, model in models.items()
    }
    seen = interleave(contenders, range(args.turns))

    speedups = [ratio(seen["ggml", rows], seen["auto", rows]) for rows in args.rows]
    print_table(
        ["rows", *args.rows],
        [
            ["ggml's kernels, ms", *(median(seen["ggml", rows]) for rows in args.rows)],
            ["ours, ms", *(median(seen["auto", rows]) for rows in args.rows)],
            ["speed ratio", *speedups],
        ],
    )
    matrices = [
        t
        for t in file.tensors.values()
        if len(t.shape) == 2 and (t == file.head or t != file.embedding)
    ]
    work = {
        "bytes": (args.rows[0], sum(t.nbytes for t in matrices)),
        "products": (args.rows[-1], args.rows[-1] * sum(math.prod(t.shape) for t in matrices)),
    }
    for limit, (rows, amount) in work.items():
        rates = [1000 * amount / ms for ms in seen["auto", rows]]
        rate, peak, share = (
            median(rates) / 1e9,
            median(seen[limit]) / 1e9,
            ratio(rates, seen[limit]),
        )
        print(f"{rows} rows: {rate:.1f} of {peak:.1f} billion {limit} a second, {share:.0%}")
    if args.plot:
        groups = [f"{rows} row{'s' * (rows > 1)}" for rows in args.rows]
        bar_chart(
            args.plot,
            f"A pass's speed over ggml's kernels: {args.target.name}",
            groups,
            {"our kernels": speedups},
        )


if __name__ == "__main__":
    main()
