"""Generated pairs on a GPU, against the CPU. Run it with `CUDA_VISIBLE_DEVICES=0`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.cython_ext.compute import device_names
from support import reference
from support.drafts import FEATURES, draft_weights
from support.engines import scheduler_of
from support.scripts import Chains, some_tokens
from support.targets import target_io
from support.training import QUICK, write_learnable

# A GPU multiplies in reduced precision.
TOLERANCES = {"f32": 0.05, "f16": 0.05, "q8_0": 0.5}

pytestmark = pytest.mark.skipif(not device_names(), reason="needs a GPU")


def assert_greedy(target, prompt, tokens):
    """Each token is the CPU's likeliest, or nearly tied with it."""
    with dg.Target(target, gpu_layers=0, threads=1, cache_type="f32") as model:
        _, logits = model.feed(prompt + tokens[:-1], outputs=len(tokens))
    assert (logits.max(axis=1) - logits[range(len(tokens)), tokens]).max() < 0.1


@pytest.mark.parametrize("name", FEATURES)
def test_a_drafts_logits_are_the_references(name, pair, subtests):
    spec, (target, draft) = FEATURES[name].spec, pair("llama", name)
    features = np.random.default_rng(0).normal(size=(20, spec.feature_size)).astype(np.float32)
    weights, tables = draft_weights(spec), target_io(target)
    expected = reference.propose(spec, weights, *tables, features, range(20), 300, 8)
    for cache_type, tolerance in TOLERANCES.items():
        for flash in (True, False):
            options = {"cache_type": cache_type, "flash_attention": flash}
            with subtests.test(**options), dg.Drafter(draft, target, **options) as drafter:
                drafter.append(features, range(20))
                tokens, logits = drafter.propose(300, width=8), drafter.logits(300, width=8)
                # Rounding may tip a chain head's choice, which changes the slots after it.
                rows = 1 + next((i for i, t in enumerate(tokens) if t != expected.tokens[i]), 8)
                np.testing.assert_allclose(logits[:rows], expected.logits[:rows], 0, tolerance)


@pytest.mark.parametrize("gpu_layers", [None, 2])
@pytest.mark.parametrize(
    ("architecture", "case"),
    [
        ("llama", "last_layer"),
        ("qwen2", "dflash2"),
        ("qwen3", "lilicorr"),
        ("qwen3moe", "plain"),
        ("gemma4", "sliding_and_full"),
        ("qwen35", "dspark_reduced"),
        ("qwen3next", "dspark_rnn_confidence"),
        ("gpt-oss", "laguna"),
    ],
)
def test_guesses_are_accepted_and_rolled_back(architecture, case, gpu_layers, open_engine, pair):
    prompt, options = some_tokens(20), {"width": 8, "gpu_layers": gpu_layers}
    with open_engine(architecture, None, **options) as plain:
        truth = plain.generate(prompt, max_tokens=40, width=1).tokens
    with open_engine(architecture, case, **options) as engine:
        assert scheduler_of(engine).target.compute.has_devices
        Chains(prompt + truth).install(engine)
        result = engine.generate(prompt, max_tokens=40)
    assert result.stats.accepted_guesses and result.stats.rejected_guesses
    assert_greedy(pair(architecture, case)[0], prompt, result.tokens)


@pytest.mark.parametrize("proposer", ["dflash", "small model", "lookup"])
def test_auto_serves_several_callers(proposer, pair):
    target, draft = pair()
    draft = {"dflash": draft, "small model": pair("qwen2")[0], "lookup": None}[proposer]
    prompts = [some_tokens(7, seed) * 9 for seed in range(4)]
    with dg.Engine(target, draft, threads=1, parallel=4) as engine, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: engine.generate(prompt, max_tokens=40), prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(target, prompt, result.tokens)


@pytest.mark.parametrize("name", ["plain", "dflash2", "dspark_reduced", "lilicorr"])
def test_a_block_that_is_not_finite_gives_no_guesses(name, pair):
    with dg.Engine(*pair("llama", name), threads=1) as engine:
        model = scheduler_of(engine).draft.model
        model.caches[0].append(np.full((4, model.spec.feature_size), np.nan, np.float32), range(4))
        assert model.blocks(model.caches, 8).propose([300], [4], 3) == [None]


def test_a_draft_is_recorded_and_trained_there(tmp_path):
    import torch

    target = write_learnable(tmp_path / "target.gguf")
    result = dg.train_draft(target, tmp_path / "draft", minutes=0.5, **QUICK)
    assert result.tokens_per_round > 1.2
    assert not torch.cuda.is_available() or torch.cuda.max_memory_allocated()
