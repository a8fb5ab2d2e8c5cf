"""Whole models on our kernels: every weight type, and the recurrence of hybrids."""

from dataclasses import replace

import numpy as np
import pytest

import dflash_gguf as dg
from support.blocks import WEIGHT_TYPES
from support.engines import scheduler_of
from support.native import every_set, needs_our_kernels
from support.scripts import Chains, some_tokens
from support.targets import VOCAB, Model, RandomBlocks, Sizes

SIZES = Sizes(hidden=256, layers=2, ffn=256, head=64)
TOKENS = some_tokens(48)


def logits(path, width, **options):
    with dg.Target(path, threads=2, context=256, **options) as target:
        passes = [target.feed(TOKENS[at : at + width], width) for at in range(0, 48, width)]
    return np.concatenate([rows for _, rows in passes])


@needs_our_kernels
@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_every_type_gives_ggmls_logits_and_the_same_bits_at_any_width(kind, tmp_path):
    path = RandomBlocks("qwen3moe", replace(SIZES, experts_used=4)).write(
        tmp_path / "target.gguf", VOCAB, lambda _: kind
    )
    alone = logits(path, 1)
    np.testing.assert_array_equal(logits(path, 16), alone)
    # Both round their activations, each in its own way.
    assert (logits(path, 16, kernels="ggml") - alone).std() < 0.15 * alone.std()
    with dg.Engine(path, threads=1, context=256) as engine:
        assert scheduler_of(engine).target.context.exact


@every_set
@pytest.mark.parametrize("state", [16, 48, 128])
@pytest.mark.parametrize("architecture", ["qwen35", "qwen3next"])
def test_the_recurrence_is_ggmls(architecture, state, isa, tmp_path):
    sizes = Sizes(hidden=64, layers=2, ffn=64, state=state)
    path = Model(architecture, sizes).write(tmp_path / "target.gguf")
    expected = logits(path, 16, kernels="ggml", cache_type="f32")
    for width in (1, 3, 48):
        actual = logits(path, width, kernels=isa, cache_type="f32")
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3)


@needs_our_kernels
@pytest.mark.parametrize("threads", [1, 3])
def test_each_snapshot_is_the_state_after_its_row(threads, tmp_path):
    sizes = Sizes(hidden=64, layers=2, ffn=64, state=48)
    path = Model("qwen35", sizes).write(tmp_path / "target.gguf")
    truth = dg.Engine(path, threads=1, width=1).generate(TOKENS, max_tokens=48).tokens
    engine = dg.Engine(path, threads=threads, width=8)
    Chains(TOKENS + truth).install(engine)
    result = engine.generate(TOKENS, max_tokens=48)
    assert result.tokens == truth
    assert set(result.stats.round_lengths) >= set(range(1, 9))


@needs_our_kernels
@pytest.mark.parametrize("odd", [{"ffn": 100}, {"head": 36}])
def test_a_draft_for_a_target_that_is_partly_ggmls_gets_a_warning(odd, tmp_path):
    path = Model("llama", replace(SIZES, **odd)).write(tmp_path / "target.gguf")
    with pytest.warns(dg.DFlashWarning, match="drafted text may differ from plain"):
        dg.Engine(path, path, threads=1, context=256)
