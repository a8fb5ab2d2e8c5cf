"""The gated delta rule and its convolution against float arithmetic."""

import numpy as np
import pytest

from dflash_gguf.cython_ext import single_op
from dflash_gguf.cython_ext.compute import Compute
from support.native import every_set, upload

pytestmark = every_set
SEQUENCES, KEY_HEADS, HEADS = 2, 2, 4


def problem(rows, size):
    rng = np.random.default_rng(rows)
    q, k = rng.normal(0, size**-0.5, (2, SEQUENCES, rows, KEY_HEADS, size))
    v = rng.normal(size=(SEQUENCES, rows, HEADS, size))
    # From no decay to so much that the state is lost.
    log_decay = -rng.choice([0, 0.01, 1, 200], (SEQUENCES, rows, HEADS, 1))
    beta = rng.random(log_decay.shape)
    return q, k, v, log_decay, beta, rng.normal(size=(SEQUENCES, HEADS, size, size))


def recur(isa, inputs, snapshots, threads=1):
    """The outputs, and the snapshots that a pass of so many rows writes."""
    compute, v, state = Compute(threads, isa), inputs[2], inputs[5]
    result, ours = single_op.recur(compute, *(upload(compute, x) for x in inputs), snapshots)
    assert ours
    outputs, states = np.split(result.ravel(), [v.size])
    return outputs.reshape(v.shape), states.reshape(-1, *state.shape)[: v.shape[1]]


@pytest.mark.parametrize(("rows", "snapshots"), [(1, 1), (1, 8), (5, 8), (8, 8), (19, 4), (19, 1)])
@pytest.mark.parametrize(("size", "threads"), [(16, 3), (48, 1), (128, 2)])
def test_outputs_and_snapshots(isa, rows, snapshots, size, threads):
    q, k, v, log_decay, beta, state = inputs = problem(rows, size)
    q, k = (np.tile(x, (1, 1, HEADS // KEY_HEADS, 1))[..., None] for x in (q, k))
    outputs, states = [], []
    for row in range(rows):
        state = state * np.exp(log_decay[:, row, ..., None])
        change = beta[:, row] * (v[:, row] - (state @ k[:, row])[..., 0])
        state = state + change[..., None] * k[:, row].swapaxes(-1, -2)
        outputs.append((state @ q[:, row])[..., 0] / np.sqrt(size))
        states.insert(0, state)
    actual = recur(isa, inputs, snapshots, threads)
    np.testing.assert_allclose(actual[0], np.stack(outputs, 1), rtol=0, atol=1e-5)
    np.testing.assert_allclose(actual[1], states[:snapshots], rtol=0, atol=1e-5)


def test_a_pass_gives_the_bits_of_its_rows_one_by_one(isa):
    *by_row, state = inputs = problem(8, 48)
    outputs, states = recur(isa, inputs, 8, threads=3)
    for row in range(8):
        output, (state,) = recur(isa, [*(x[:, [row]] for x in by_row), state], 1)
        np.testing.assert_array_equal(output, outputs[:, [row]])
        np.testing.assert_array_equal(state, states[7 - row])


@pytest.mark.parametrize(("channels", "width"), [(64, 4), (320, 4), (96, 4), (64, 3)])
def test_the_convolution_gives_each_row_the_bits_that_it_has_alone(isa, channels, width):
    def convolve(x):
        result, ours = single_op.convolve(compute, upload(compute, x), upload(compute, weights))
        assert ours == (channels % 64 == 0 and width == 4)
        return result

    rng, compute = np.random.default_rng(0), Compute(3, isa)
    x, weights = rng.normal(size=(SEQUENCES, channels, 22)), rng.normal(size=(channels, width))
    windows, actual = np.lib.stride_tricks.sliding_window_view(x, width, axis=2), convolve(x)
    np.testing.assert_allclose(actual, np.einsum("sctw,cw->stc", windows, weights), atol=1e-5)
    np.testing.assert_array_equal(convolve(x[1:, :, -width:])[0], actual[1, -1:])
