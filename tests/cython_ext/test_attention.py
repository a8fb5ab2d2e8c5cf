"""The attention kernel against float arithmetic on the dequantised cache."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import dequantize, quantize

from dflash_gguf.cython_ext import single_op
from dflash_gguf.cython_ext.compute import Compute
from support.native import every_set, upload

pytestmark = [
    every_set,
    pytest.mark.parametrize("kind", [Type.F16, Type.F32, Type.Q8_0], ids=lambda kind: kind.name),
]
SCALE = 0.2


def problem(rows, heads=4, kv_heads=2, size=32, cells=72):
    """Queries, keys, values, and a mask with gaps that leaves each query something to see."""
    rng = np.random.default_rng(rows)
    k, v = rng.normal(size=(2, kv_heads, cells, size)).astype(np.float32)
    mask = np.where(rng.random((rows, cells)) < 0.4, -np.inf, 0)
    mask[:, :9] = mask[:, 24:40] = mask[::2, -17:] = -np.inf
    mask[:, 12] = 0
    return 2 * rng.normal(size=(heads, rows, size)).astype(np.float32), k, v, mask


def attend(isa, kind, q, k, v, mask, softcap=0, sinks=None, threads=1):
    compute = Compute(threads, isa)
    result, ours = single_op.attend(
        compute,
        upload(compute, q),
        upload(compute, k.swapaxes(0, 1).copy(), kind),
        upload(compute, v.swapaxes(0, 1).copy(), kind),
        upload(compute, mask, Type.F16),
        SCALE,
        softcap,
        None if sinks is None else upload(compute, sinks),
    )
    assert ours == (isa is not None)
    return result


def in_floats(q, k, v, mask, softcap=0, sinks=None):
    keys, values = (np.repeat(x, len(q) // len(x), axis=0) for x in (k, v))
    scores = q.astype(np.float64) @ keys.transpose(0, 2, 1) * SCALE
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + mask
    total = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    if sinks is not None:
        total = np.logaddexp(total, sinks[:, None, None])
    return (np.exp(scores - total) @ values).transpose(1, 0, 2)


def check(isa, kind, q, k, v, mask, softcap=0, sinks=None, threads=1):
    keys, values = (dequantize(quantize(x, kind), kind) for x in (k, v))
    if kind == Type.Q8_0:
        # The kernel rounds queries too, but leaves these as they are.
        q = dequantize(quantize(q, kind), kind)
    actual = attend(isa, kind, q, k, v, mask, softcap, sinks, threads)
    error = np.abs(actual - in_floats(q, keys, values, mask, softcap, sinks))
    if (isa, kind) == ("avx512-bf16", Type.Q8_0):
        # The most that rounding each weight and each value to bf16 can add.
        error -= 2**-7 * in_floats(q, keys, np.abs(values), mask, softcap, sinks)
    assert error.max() <= 1e-4


def test_it_strays_from_a_float_cache_no_further_than_ggml(isa, kind):
    q, k, v, mask = problem(16, size=128, cells=2048)
    truth = in_floats(q / 2, k, v, mask)
    ours, ggml = (np.square(attend(x, kind, q / 2, k, v, mask) - truth).mean() for x in (isa, None))
    assert ours <= max(1.1 * ggml, 1e-12)


def test_1_to_33_rows(isa, kind):
    for rows in range(1, 34):
        check(isa, kind, *problem(rows))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_head_counts_and_sizes(isa, kind, threads):
    sizes = [
        (1, 1, 32),
        (9, 3, 64),
        (5, 5, 96),
        (64, 1, 32),
        (2, 1, 512),
        (8, 2, 256),
        (3, 1, 80),
        (3, 1, 40),
    ]
    for heads, kv_heads, size in sizes[: -2 if kind == Type.Q8_0 else None]:
        check(isa, kind, *problem(5, heads, kv_heads, size, cells=264), threads=threads)


@pytest.mark.parametrize("softcap", [0, 1.5])
@pytest.mark.parametrize("sinks", [None, np.array([-30.0, 0.0, 4.0, 60.0])])
def test_sinks_and_softcap(isa, kind, softcap, sinks):
    check(isa, kind, *problem(7), softcap, sinks)


def test_huge_scores_do_not_overflow(isa, kind):
    q, k, v, mask = problem(3)
    check(isa, kind, 100 * q, k, v, mask)


def test_a_query_that_sees_nothing_gives_zeros(isa, kind):
    q, k, v, mask = problem(3)
    mask[1] = -np.inf
    assert not attend(isa, kind, q, k, v, mask)[1].any()
    assert not attend(isa, kind, q[:, 1:2], k, v, mask[1:2]).any()


def test_a_row_does_not_depend_on_the_others_or_on_threads(isa, kind):
    q, k, v, mask = problem(33, heads=8)
    alone = np.concatenate([attend(isa, kind, q[:, [i]], k, v, mask[[i]]) for i in range(33)])
    for count in range(2, 34):
        rows = np.random.default_rng(count).permutation(33)[:count]
        together = attend(
            isa, kind, q[:, rows], k, v, mask[rows], threads={5: 2, 17: 3}.get(count, 1)
        )
        np.testing.assert_array_equal(together, alone[rows])


def test_masked_cells_between_a_querys_own_change_no_bit(isa, kind):
    q, k, v, mask = problem(4)
    _, wide_k, wide_v, wide_mask = problem(4, cells=200)
    own = np.sort(np.random.default_rng(0).permutation(200)[:72])
    wide_mask[:] = -np.inf
    wide_k[:, own], wide_v[:, own], wide_mask[:, own] = k, v, mask
    spread = attend(isa, kind, q, wide_k, wide_v, wide_mask)
    np.testing.assert_array_equal(spread, attend(isa, kind, q, k, v, mask))


@pytest.mark.parametrize("cells", [264, 30_000])
def test_many_rows_and_heads_give_the_bits_of_each_row_alone(isa, kind, cells):
    """Past some length, fewer queries share a sweep. Steep scores make weights underflow."""
    rows, heads = (70, 36) if cells < 1000 else (26, 2)
    q, k, v, mask = problem(rows, heads, heads // 2, cells=cells)
    q[:, ::2] *= 12
    together = attend(isa, kind, q, k, v, mask)
    for row in (0, 1, rows - 2, rows - 1):
        alone = attend(isa, kind, q[:, [row]], k, v, mask[[row]])
        np.testing.assert_array_equal(together[[row]], alone)
