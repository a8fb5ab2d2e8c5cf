"""One target pass by its number of rows: our kernels against ggml's, and against the hardware."""

import argparse
import ctypes
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from dflash_gguf.formats.target_file import read_target
from dflash_gguf.runtime.loading import load_alone
from dflash_gguf.runtime.options import EngineConfig
from dflash_gguf.runtime.target.model import LanguageModel
from interleave import bar_chart, interleave, print_table, ratio

CONTEXT = 64


def milliseconds(model: LanguageModel, rows: int, _turn: int) -> float:
    tokens = [500 + 37 * row for row in range(rows)]
    for _ in range(2):  # the first builds the graph
        model.slots[0].rewind(CONTEXT)
        start = time.perf_counter()
        list(model.feed(model.slots[0], tokens, rows))
    return 1000 * (time.perf_counter() - start)


def hardware_limits(threads: int) -> dict[str, Callable[[int], float]]:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("peaks.c"), f"{folder}/peaks.so"
        subprocess.run(
            ["cc", "-O2", "-mavx2", "-fopenmp", "-shared", "-fPIC", source, "-o", built], check=True
        )
        library = ctypes.CDLL(built)
    library.read_bandwidth.restype = library.multiply_peak.restype = ctypes.c_double
    return {
        "bytes": lambda _: library.read_bandwidth(threads),
        "products": lambda _: library.multiply_peak(threads),
    }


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
    models = {}
    for kernels in ("auto", "ggml"):
        config = EngineConfig(context=512, threads=args.threads, kernels=kernels)
        model = models[kernels] = load_alone(file, config)
        model.catch_up(model.slots[0], list(range(500, 500 + CONTEXT)), CONTEXT)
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
