"""The matrix kernels against dequantised float arithmetic."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quantize

from dflash_gguf.cython_ext import single_op, tensors
from dflash_gguf.cython_ext.compute import Compute
from dflash_gguf.formats.gguf.tensor_types import BLOCKS, NewerType
from support.blocks import QUANTISED, WEIGHT_TYPES, dequantised, set_scales
from support.native import every_set, upload

FLOATS = (Type.F32, Type.F16, Type.BF16, NewerType.F8_E4M3)
# The largest integer that activations are rounded to.
TOP = 127
# Against these weights, a set with 16-bit sums rounds more coarsely where a sum would overflow.
WHOLE_BYTES = (Type.IQ4_NL, Type.IQ4_XS)
LARGE = (Type.Q5_K, *(kind for kind in QUANTISED if kind.name[:3] in ("IQ1", "IQ2", "IQ3")))

pytestmark = [every_set, pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


class Matrix:
    """Random blocks, so every bit pattern occurs, or blocks that repeat the bytes `fill`."""

    def __init__(self, isa, rng, kind, rows, blocks, *, experts=(), fill=None):
        length, size = BLOCKS[kind]
        self.isa, self.kind, self.columns = isa, kind, blocks * max(length, 8)
        self.shape = (*experts, rows, self.columns)
        if kind in QUANTISED:
            data = rng.integers(0, 256, (*experts, rows, self.columns // length, size), np.uint8)
            if fill is not None:
                data[:] = np.resize(fill, rows)[:, None, None]
            set_scales(rng, kind, data, 0.01)
            self.data = data.reshape(*experts, rows, -1)
        else:
            values = rng.normal(size=self.shape) if fill is None else np.full(self.shape, 65000.0)
            self.data = quantize(values.astype(np.float32), kind).view(np.uint8)
        self.values = dequantised(kind, self.data).astype(np.float64)

    def times(self, x, threads=1, experts=None):
        compute = Compute(threads, self.isa)
        weights = tensors.weights(compute, self.kind, self.shape, self.data)
        ids = None if experts is None else upload(compute, experts, Type.I32)
        product, ours = single_op.multiply(compute, weights, upload(compute, x), ids)
        assert ours
        return product[0] if x.ndim == 2 else product

    def lossless(self, rng, *rows):
        """Activations that the kernel's rounding keeps, so that only float error remains."""
        most = 8 if self.kind in WHOLE_BYTES else 60 if self.kind in LARGE else TOP
        x = rng.integers(-most, most + 1, (*rows, self.columns)).astype(np.float64)
        x[..., ::32] = TOP
        if self.kind in WHOLE_BYTES:
            x[..., 1::32] = 0
        return x * 2.0 ** rng.integers(-12, 0, (*rows, 1))

    def check(self, x, threads=1):
        error = abs(self.times(x, threads) - x @ self.values.T)
        assert (error <= 2e-6 * abs(x).sum(-1, keepdims=True) * abs(self.values).max(-1)).all()


def test_1_to_33_rows(isa, kind, rng):
    matrix = Matrix(isa, rng, kind, 19, 3)
    for rows in range(1, 34):
        matrix.check(matrix.lossless(rng, rows))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_odd_shapes(isa, kind, threads, rng):
    for outputs, blocks, rows in [(1, 1, 1), (7, 9, 5), (9, 33, 2), (257, 2, 13), (8, 1, 70)]:
        matrix = Matrix(isa, rng, kind, outputs, blocks)
        matrix.check(matrix.lossless(rng, rows), threads)


def test_extreme_blocks_do_not_overflow(isa, kind, rng):
    matrix = Matrix(isa, rng, kind, 16, 9, fill=[0x00, 0xFF, 0x80, 0x7F, 0x0F, 0xF0, 0x81, 0xAA])
    signs = [np.resize(pattern, matrix.columns) for pattern in ([1], [-1], [1, -1], [1, 1, -1, -1])]
    matrix.check(np.array([*signs, *np.sign(matrix.values)], np.float64))


def test_sums_at_the_edge_of_overflow(isa, kind, rng):
    """Rounding adds little to these, and one sum that wrapped would add far more."""
    matrix = Matrix(isa, rng, kind, 16, 2, fill=[0x00, 0xFF, 0x80, 0x7F, 0x0F, 0xF0, 0x81, 0xAA])
    levels = np.linspace(0.01, 1, 200)[:, None]
    x = np.concatenate([np.where(np.arange(matrix.columns) % 32 < n, 1, levels) for n in (1, 2)])
    x = np.concatenate([x, x * np.sign(matrix.values[rng.integers(16, size=len(x))])])
    error = abs(matrix.times(x) - x @ matrix.values.T)
    assert (error <= 0.04 * abs(matrix.values).sum(-1) + 1e-9).all()


def test_rounding_of_activations_is_half_a_step_at_most(isa, kind, rng):
    matrix = Matrix(isa, rng, kind, 24, 4)
    x = rng.normal(size=(9, matrix.columns)).astype(np.float32)
    step = 1e-5 if kind in FLOATS else abs(x).max() / TOP
    if kind in WHOLE_BYTES and isa in ("avx2", "avx512"):
        step *= 2.5
    # Independent errors, uniform within half a step, have this deviation.
    deviation = step / np.sqrt(12) * np.linalg.norm(matrix.values, axis=1)
    assert (abs(matrix.times(x) - x @ matrix.values.T) < 5 * deviation).all()


def test_a_row_does_not_depend_on_the_others_or_on_threads(isa, kind, rng):
    matrix = Matrix(isa, rng, kind, 41, 5)
    x = rng.normal(size=(33, matrix.columns)) * 10.0 ** rng.integers(-4, 5, (33, 1))
    alone = np.concatenate([matrix.times(row[None]) for row in x])
    for count in range(2, 34):
        rows = rng.permutation(33)[:count]
        threads = {5: 2, 17: 3}.get(count, 1)
        np.testing.assert_array_equal(matrix.times(x[rows], threads), alone[rows])


def test_zeros_and_nan_stay_in_their_rows(isa, kind, rng):
    matrix = Matrix(isa, rng, kind, 8, 2)
    x = rng.normal(size=(4, matrix.columns))
    x[0], x[1, 3], x[2, -1] = 0, np.nan, np.inf
    product = matrix.times(x)
    assert not product[0].any()
    assert not np.isfinite(product[1:3]).any()
    np.testing.assert_array_equal(product[3:], matrix.times(x[3:]))


@pytest.mark.parametrize("inputs", [1, 3], ids=["shared input", "input per expert"])
def test_experts(isa, kind, inputs, rng):
    matrix = Matrix(isa, rng, kind, 24, 2, experts=(5,))
    for tokens, threads in [(1, 1), (2, 3), (7, 1), (33, 2)]:
        x = matrix.lossless(rng, tokens, inputs)
        ids = np.array([rng.permutation(5)[:3] for _ in range(tokens)])
        product = matrix.times(x, threads, ids)
        expected = (matrix.values[ids] @ x[..., None])[..., 0]
        np.testing.assert_allclose(product, expected, atol=1e-5 * abs(expected).max())
        np.testing.assert_array_equal(product[-1:], matrix.times(x[-1:], 1, ids[-1:]))


def test_freed_weights_are_not_mistaken_for_new_ones_at_their_address(isa, kind, rng):
    compute = Compute(1, isa)
    for _ in range(6):
        matrix = Matrix(isa, rng, kind, 8, 1)
        x = matrix.lossless(rng, 2)
        weights = tensors.weights(compute, kind, matrix.shape, matrix.data)
        product, _ = single_op.multiply(compute, weights, upload(compute, x))
        del weights
        np.testing.assert_array_equal(product[0], matrix.times(x))
