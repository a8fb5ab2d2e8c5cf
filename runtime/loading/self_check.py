"""Choosing an instruction set, and holding its kernels against the portable reference."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import dequantize, quantize
from numpy.typing import NDArray

from ...cython_ext import compute, kernels, single_op, tensors
from ...formats.errors import DFlashError, warn
from ...formats.gguf.tensor_types import BLOCKS, TensorType

_REFERENCE = "generic"
# They are only for checking the others, and slower than ggml's kernels.
_NEVER_CHOSEN = (_REFERENCE, "vnni-emulated")
# A group and part of another, by 1 row and by two tiles of different sizes.
_OUTPUTS, _COLUMNS, _ROWS = 19, 512, (1, 15)
_SOFTCAP = 5.0


def choose_instruction_set(wanted: str, types: Iterable[TensorType] = ()) -> str | None:
    """The set to run weights of `types` with, for the option `kernels`. None for ggml's kernels."""
    supported = kernels.instruction_sets()
    if wanted not in ("auto", "ggml", *supported):
        fix = f"Choose from: auto, ggml, {', '.join(supported)}."
        raise DFlashError("kernels", f"this CPU does not have {wanted}", fix)
    if wanted == "ggml" or (wanted == "auto" and supported[0] in _NEVER_CHOSEN):
        return None
    name = supported[0] if wanted == "auto" else wanted
    products = (_check_products(name, kind) for kind in types)
    if _check_attention(name) and _check_recurrence(name) and _check_scans(name) and all(products):
        return name
    warn(f"the {name} kernels failed their self-check, so ggml's own kernels run instead")
    return None


@functools.cache
def _check_products(name: str, kind: TensorType) -> bool:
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
    if not all(_close(product(name, rows), expected[:rows]) for rows in _ROWS):
        return False
    # The same weights as two experts of eight outputs, both chosen by each row.
    on, chosen = compute.Compute(1, name), np.tile(np.arange(2, dtype=np.int32), (len(x), 1))
    experts = tensors.weights(on, kind, (2, 8, _COLUMNS), weights[:16])
    ids = tensors.weights(on, Type.I32, chosen.shape, chosen)
    result, taken = single_op.multiply(on, experts, _floats(on, x[:, None]), ids)
    return taken and _close(result.reshape(-1, 16), expected[:, :16])


@functools.cache
def _check_attention(name: str) -> bool:
    """Against NumPy, which also shows that ggml lets a node be taken over."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 24, 64)).astype(np.float32)
    # Against Q8_0 the kernel rounds the queries, and it leaves these as they are.
    q = dequantize(quantize(q, Type.Q8_0), Type.Q8_0)
    on = compute.Compute(1, name)
    # Many queries first copy the cache as floats, and a few read each type in its own way.
    for kind, rows, cap in itertools.product((Type.F16, Type.Q8_0), (5, 24), (0, _SOFTCAP)):
        slack = 0.02 if (name, kind) == ("avx512-bf16", Type.Q8_0) else 1e-4
        stored = quantize(k, kind), quantize(v, kind)
        keys, values = (tensors.weights(on, kind, (24, 1, 64), x) for x in stored)
        mask = tensors.weights(on, Type.F16, (rows, 24), np.zeros((rows, 24), np.float16))
        operands = _floats(on, q[:, :rows]), keys, values, mask
        # The case with a soft cap also has a sink, whose score is 0.
        sink = _floats(on, np.zeros(1, np.float32)) if cap else None
        result, taken = single_op.attend(on, *operands, 0.125, cap, sink)
        scores = 0.125 * q[0, :rows] @ dequantize(stored[0], kind)[0].T
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        weights /= weights.sum(axis=1, keepdims=True) + (sink is not None)
        expected = weights @ dequantize(stored[1], kind)[0]
        if not (taken and _close(result[:, 0], expected, slack)):
            return False
    return True


@functools.cache
def _check_recurrence(name: str) -> bool:
    """With the convolution before it, against ggml's own kernels."""
    rng = np.random.default_rng(0)
    shapes = [(3, 2, 32)] * 3 + [(3, 2, 1)] * 2 + [(2, 32, 32), (1, 64, 6), (64, 4)]
    inputs = [rng.uniform(-0.5, 0.5, shape).astype(np.float32) for shape in shapes]

    def result(instruction_set: str | None) -> NDArray[np.float32]:
        on = compute.Compute(1, instruction_set)
        q, k, v, log_decay, beta, state, mixed, taps = (_floats(on, x) for x in inputs)
        recurred = single_op.recur(on, q, k, v, log_decay, beta, state, 2)[0]
        return np.append(recurred, single_op.convolve(on, mixed, taps)[0])

    return _close(result(name), result(None))


def _check_scans(name: str) -> bool:
    logits = np.random.default_rng(0).normal(size=203).astype(np.float32)
    best, total = kernels.Scans(name).largest(logits)
    return bool(best == logits.argmax() and abs(total - np.logaddexp.reduce(logits)) < 1e-4)


def _floats(on: compute.Compute, values: NDArray[np.float32]) -> tensors.Tensor:
    return tensors.weights(on, Type.F32, values.shape, values)


def _close(actual: NDArray[np.float32], expected: NDArray[np.float32], slack: float = 1e-4) -> bool:
    return bool(np.abs(actual - expected).max() <= slack * np.abs(expected).max())
