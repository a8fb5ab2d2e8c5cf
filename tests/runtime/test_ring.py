"""The ring holds what a rebuild would, whatever it has been through."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dflash_gguf as dg
from dflash_gguf.cython_ext.compute import Compute
from dflash_gguf.cython_ext.ring import Ring
from support import reference
from support.checkpoints import refused
from support.drafts import FEATURES, draft_weights
from support.engines import scheduler_of
from support.targets import target_io

ANCHOR = 300
STEPS = st.one_of(
    st.tuples(st.just("append"), st.integers(1, 20) | st.integers(60, 300)),
    st.tuples(st.just("rewind"), st.integers(0, 10) | st.integers(50, 200)),
    st.tuples(st.just("skip"), st.integers(1, 100)),
    st.tuples(st.just("propose"), st.integers(2, 8)),
)


@pytest.mark.parametrize(
    ("case", "window"), [("plain", 1), ("plain", 64), ("sliding_and_full", 90), ("all_sliding", 64)]
)
def test_the_ring_equals_a_rebuild(case, window, pair):
    spec, (target, draft) = FEATURES[case].spec, pair("llama", case)
    weights, io = draft_weights(spec), target_io(target)
    drafter = dg.Drafter(draft, target, draft_context=window, threads=1, cache_type="f32")

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.lists(STEPS, max_size=14))
    @example([("append", 300), ("propose", 8), ("rewind", 64), ("propose", 8), ("rewind", 1)])
    @example([("append", 128), ("propose", 8), ("rewind", 100), ("append", 300), ("rewind", 70)])
    def run(steps):
        rng, rows, end = np.random.default_rng(0), {}, 0
        drafter.rewind(0)

        def matrix(positions):
            return np.reshape([rows[p] for p in positions], (len(positions), spec.feature_size))

        for action, count in [*steps, ("propose", 8)]:
            if action == "append":
                new = range(end, end := end + count)
                rows.update(zip(new, rng.normal(size=(count, spec.feature_size)), strict=True))
                drafter.append(matrix(new), new)
            elif action == "skip":
                end += count
            elif action == "rewind":
                end = max(end - count, 0)
                rows = {p: row for p, row in rows.items() if p < end}
                needed = drafter.rewind(end)
                again = [p for p in rows if p >= needed]
                drafter.append(matrix(again), again)
            else:
                seen = [p for p in rows if p >= end - window]
                expected = reference.propose(
                    spec, weights, *io, matrix(seen), seen, ANCHOR, count, position=end
                )
                actual = drafter.logits(ANCHOR, position=end, width=count)
                np.testing.assert_allclose(actual, expected.logits, rtol=0, atol=5e-3)

    run()


@pytest.fixture
def drafter(pair):
    target, draft = pair()
    return dg.Drafter(draft, target, draft_context=64, threads=1)


def rows(count):
    return np.random.default_rng(0).normal(size=(count, FEATURES["plain"].spec.feature_size))


def test_a_short_rewind_of_a_wrapped_ring_needs_no_rows_again(drafter):
    drafter.append(rows(500), range(500))
    assert drafter.rewind(490) == 490
    assert drafter.rewind(200) == 200 - 64


def test_the_ring_does_not_grow_with_the_text(open_engine):
    engine = open_engine(draft_context=64)
    engine.generate([300] * 2000, max_tokens=3, width=4)
    assert scheduler_of(engine).draft.model.caches[0].ring.capacity == 128


@pytest.mark.parametrize("positions", [[4, 5], [6, 6], [7, 6], [-1, 9], [5.0, 6.0], [5, 2**31]])
def test_positions_must_rise(drafter, positions):
    drafter.append(rows(5), range(5))
    before = drafter.logits(ANCHOR)
    with refused("position"):
        drafter.append(rows(2), positions)
    np.testing.assert_array_equal(drafter.logits(ANCHOR), before)


def test_features_that_are_not_finite_do_no_lasting_harm(drafter):
    drafter.append(rows(5), range(5))
    before = drafter.logits(ANCHOR)
    drafter.append(np.nan * rows(5), range(5, 10))
    with refused("not finite"):
        drafter.propose(ANCHOR)
    drafter.append(rows(5), range(5))
    np.testing.assert_array_equal(drafter.logits(ANCHOR), before)


@pytest.mark.parametrize(("window", "slots"), [(1, 256), (128, 256), (129, 512), (4096, 4352)])
def test_on_a_device_the_ring_is_a_multiple_of_256(window, slots):
    # The CPU stands in for a device.
    ring = Ring(Compute(1, None, ["CPU"]), 0, 1, 1, window, 0)
    assert len(ring.keys[0].read()) == 4 * slots
