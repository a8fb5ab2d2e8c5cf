"""Attention alone, by the length of the context: its time over the time to stream its cache."""

import argparse
import time
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quantize
from numpy.typing import NDArray

from dflash_gguf.cython_ext import single_op, tensors
from dflash_gguf.cython_ext.compute import Compute
from dflash_gguf.runtime.loading.self_check import choose_instruction_set
from hardware import hardware_limits
from interleave import interleave, print_table, ratio

# Heads, KV heads, their size, and the cache's type.
LAYERS = (
    (32, 8, 128, Type.F16),
    (32, 8, 128, Type.Q8_0),
    (64, 8, 64, Type.F16),
    (16, 4, 256, Type.F16),
    (8, 1, 256, Type.F16),
)
CELLS = (4096, 32768)
ROWS = (1, 8)
# Each turn reads as many layers' caches as make this, so that none stays in the CPU's.
BYTES = 128 << 20


def upload(compute: Compute, values: NDArray[np.float32], kind: Type) -> tensors.Tensor:
    return tensors.weights(compute, kind, values.shape, quantize(values, kind))


def measure(
    compute: Compute, layer: tuple[int, int, int, Type], cells: int, turns: int
) -> list[float]:
    heads, kv_heads, size, kind = layer
    rng = np.random.default_rng(0)
    some = quantize(rng.normal(size=(256, kv_heads, size)).astype(np.float32), kind)
    data = np.tile(some, (cells // 256, 1, 1))
    caches = [
        [tensors.weights(compute, kind, (cells, kv_heads, size), data) for _ in "kv"]
        for _ in range(-(-BYTES // (2 * data.nbytes)))
    ]

    def bytes_a_second(rows: int, _turn: int) -> float:
        q = upload(compute, rng.normal(size=(heads, rows, size)).astype(np.float32), Type.F32)
        mask = upload(compute, np.zeros((rows, cells), np.float32), Type.F16)
        start = time.perf_counter()
        for k, v in caches:
            single_op.attend(compute, q, k, v, mask, size**-0.5, 0, None)
        return 2 * data.nbytes * len(caches) / (time.perf_counter() - start)

    contenders = {rows: partial(bytes_a_second, rows) for rows in ROWS}
    seen = interleave(contenders | {0: hardware_limits(compute.threads)["bytes"]}, range(turns))
    return [ratio(seen[0], seen[rows]) for rows in ROWS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    compute = Compute(args.threads, choose_instruction_set(args.kernels))
    print_table(
        ["Heads", "Cache", *(f"{rows} of {cells}" for cells in CELLS for rows in ROWS)],
        (
            ["{}/{} x {}".format(*layer), layer[3].name.lower()]
            + [figure for cells in CELLS for figure in measure(compute, layer, cells, args.turns)]
            for layer in LAYERS
        ),
    )


if __name__ == "__main__":
    main()
