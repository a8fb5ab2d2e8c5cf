"""Choosing an instruction set, and holding its kernels against the portable reference."""

import functools
from collections.abc import Iterable

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ..cython_ext import compute, kernels, single_op, tensors
from ..formats.errors import DFlashError, warn
from ..formats.tensor_types import BLOCKS, TensorType

_REFERENCE = "generic"
# They are only for checking the others, and slower than ggml's kernels.
_NEVER_CHOSEN = (_REFERENCE, "vnni-emulated")
# A group and part of another, by 1 row and by two tiles of different sizes.
_OUTPUTS, _COLUMNS, _ROWS = 19, 512, (1, 15)


def choose_instruction_set(wanted: str, types: Iterable[TensorType] = ()) -> str | None:
    """The set to run weights of `types` with, for the option `kernels`. None for ggml's kernels."""
    supported = kernels.instruction_sets()
    if wanted not in ("auto", "ggml", *supported):
        fix = f"Choose from: auto, ggml, {', '.join(supported)}."
        raise DFlashError("kernels", f"this CPU does not have {wanted}", fix)
    if wanted == "ggml" or (wanted == "auto" and supported[0] in _NEVER_CHOSEN):
        return None
    name = supported[0] if wanted == "auto" else wanted
    if _attends_rightly(name) and all(_multiplies_rightly(name, kind) for kind in types):
        return name
    warn(f"the {name} kernels failed their self-check, so ggml's own kernels run instead")
    return None


@functools.cache
def _multiplies_rightly(name: str, kind: TensorType) -> bool:
    length, size = BLOCKS[kind]
    rng = np.random.default_rng(0)
    # Any bits, except that every float among them stays finite.
    weights = rng.integers(0, 256, (_OUTPUTS, _COLUMNS // length * size), np.uint8) & 0xBF
    if kind == Type.MXFP4:
        weights[:, ::size] = 127
    # Whole numbers that every set rounds to themselves, since no 16-bit sum of them overflows.
    x = rng.integers(-8, 9, (max(_ROWS), _COLUMNS)).astype(np.float32)
    x[:, ::32], x[:, 1::32] = 127, 0

    def product(instruction_set: str, rows: int) -> NDArray[np.float32]:
        on = compute.Compute(1, instruction_set)
        matrix = tensors.weights(on, kind, (_OUTPUTS, _COLUMNS), weights)
        result, taken = single_op.multiply(on, matrix, _floats(on, x[:rows]))
        return result[0] if taken else np.full((rows, _OUTPUTS), np.nan, np.float32)

    expected = product(_REFERENCE, max(_ROWS))
    return all(_close(product(name, rows), expected[:rows]) for rows in _ROWS)


@functools.cache
def _attends_rightly(name: str) -> bool:
    """Against NumPy, which also shows that ggml lets a node be taken over."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 24, 64)).astype(np.float16)
    on = compute.Compute(1, name)
    keys, values, mask = (
        tensors.weights(on, Type.F16, x.shape, x) for x in (k, v, np.zeros((24, 24), np.float16))
    )
    result, taken = single_op.attend(
        on, _floats(on, q.astype(np.float32)), keys, values, mask, 0.125
    )
    weights = np.exp(0.125 * q[0].astype(np.float32) @ k[0].T)
    return taken and _close(result[:, 0], weights / weights.sum(axis=1, keepdims=True) @ v[0])


def _floats(on: compute.Compute, values: NDArray[np.float32]) -> tensors.Tensor:
    return tensors.weights(on, Type.F32, values.shape, values)


def _close(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> bool:
    return bool(np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max())
