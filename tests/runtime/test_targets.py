"""Whatever is guessed, every kind of target gives the text of plain decoding."""

from unittest import mock

import gguf
import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.formats.target.file import TargetFile
from dflash_gguf.runtime.proposers.dflash.model import DraftCache
from dflash_gguf.runtime.target.model import LanguageModel
from support.engines import scheduler_of
from support.logits import recorded_logits
from support.native import needs_our_kernels
from support.scripts import Chains, some_tokens
from support.targets import ARCHITECTURES, HIDDEN, LAYERS, Q8_0, target_io

PROMPT = some_tokens(21)
COUNT = 48


def answer(engine, prompt=PROMPT, **options):
    return engine.generate(prompt, **{"max_tokens": COUNT} | options)


def run_script(open_engine, pair, architecture, case="plain", **options):
    """Checks the text, and that the draft saw each accepted token's own features."""
    truth = answer(open_engine(architecture, None, **options)).tokens
    assert len(set(truth)) > 10
    engine = open_engine(architecture, case, **options)
    Chains(PROMPT + truth).install(engine)
    with mock.patch.object(
        DraftCache, "append", autospec=True, side_effect=DraftCache.append
    ) as spy:
        result = answer(engine)
    assert result.tokens == truth

    seen = np.concatenate([call.args[1] for call in spy.call_args_list])
    assert [p for call in spy.call_args_list for p in call.args[2]] == list(range(len(seen)))
    layers = scheduler_of(engine).draft.model.spec.target_layer_ids
    target = dg.Target(pair(architecture)[0], capture=layers, threads=1)
    expected, _ = target.feed((PROMPT + truth)[:-1])
    slack = 0.2 if options.get("cache_type") == "q8_0" else 0.02
    np.testing.assert_allclose(seen, expected, rtol=0, atol=slack * abs(expected).max())
    return result.stats.round_lengths


@pytest.mark.parametrize(
    ("case", "kernels"), [("last_layer", "auto"), ("plain", "auto"), ("plain", "ggml")]
)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_miss_at_every_position(architecture, case, kernels, open_engine, pair):
    # ggml's f16 attention rounds differently at each width, which can tip a near-tie.
    options = {"kernels": kernels, "cache_type": "f32" if kernels == "ggml" else "f16"}
    rounds = run_script(open_engine, pair, architecture, case, **options)
    assert rounds[:12] == [1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"cache_type": "q8_0"}, marks=needs_our_kernels),
        {"flash_attention": False, "cache_type": "f32"},
    ],
    ids=str,
)
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
def test_a_miss_at_every_position_with_other_caches(architecture, options, open_engine, pair):
    rounds = run_script(open_engine, pair, architecture, **options)
    assert rounds[:8] == [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("architecture", "width", "replays"),
    [("qwen35", 8, False), ("qwen35", 4, True), ("qwen3next", 8, True)],
)
def test_hybrids_replay_only_where_snapshots_do_not_reach(
    architecture, width, replays, open_engine, pair
):
    with mock.patch.object(
        LanguageModel, "feed", autospec=True, side_effect=LanguageModel.feed
    ) as spy:
        run_script(open_engine, pair, architecture, width=width)
    # The check of the features feeds a target of its own, last.
    assert any(call.args[2] for call in spy.call_args_list[:-1]) == replays


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_refused_rollback_runs_the_text_again(architecture, open_engine):
    class Refusing:
        """Fails to drop a tail as libllama does: with False, and no change."""

        def __getattr__(self, name):
            return getattr(target.context, name)

        def truncate(self, sequence, length):
            refusals.append(length)
            return length == 0 and target.context.truncate(sequence, 0)

    engine, refusals = open_engine(architecture), []
    truth = answer(open_engine(architecture), width=1).tokens
    target = scheduler_of(engine).target
    target.slots[0]._context = Refusing()
    Chains(PROMPT + truth).install(engine)
    assert answer(engine).tokens == truth
    assert any(refusals)


@needs_our_kernels
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_auto_and_every_width_give_the_plain_text(architecture, pair):
    target, draft = pair(architecture, type=Q8_0)
    # Repeats give the lookup something to guess.
    prompt = some_tokens(7) * 9
    truth = answer(dg.Engine(target, threads=1), prompt, max_tokens=40).tokens
    engine = dg.Engine(target, draft, threads=1)
    for width in ("auto", 2, 17, "auto"):
        assert answer(engine, prompt, width=width, max_tokens=40).tokens == truth, width


@needs_our_kernels
@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_are_the_same_bits_at_every_width(architecture, cache_type, pair):
    target = dg.Target(pair(architecture, type=Q8_0)[0], threads=1, cache_type=cache_type)

    def logits(width):
        target.rewind(0)
        target.feed(PROMPT)
        tokens = some_tokens(48, seed=1)
        return np.concatenate(
            [target.feed(tokens[at : at + width], width)[1] for at in range(0, 48, width)]
        )

    alone = logits(1)
    for width in (2, 3, 8, 16, 48):
        np.testing.assert_array_equal(logits(width), alone)


@needs_our_kernels
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_are_the_same_bits_with_and_without_a_draft(architecture, open_engine):
    prompt = some_tokens(300)
    with recorded_logits() as seen:
        truth = answer(open_engine(architecture, None), prompt).tokens
        # This draft also changes how the prompt is cut into chunks.
        engine = open_engine(architecture, "last_layer")
        Chains(prompt + truth).install(engine)
        answer(engine, prompt)
        answer(engine, prompt)
    for logits in seen[1:]:
        np.testing.assert_array_equal(logits, seen[0])


@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - {"qwen2"}))
def test_the_callback_captures_what_native_taps_do(architecture, pair):
    def capture():
        target = dg.Target(pair(architecture)[0], capture=(2, 0, 1), threads=1)
        return target.feed(some_tokens(300))[0]

    native = capture()
    with mock.patch.object(TargetFile, "has_layer_taps", False):
        np.testing.assert_array_equal(capture(), native)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_last_layers_capture_leads_to_the_logits(architecture, pair):
    path, _ = pair(architecture)
    target = dg.Target(path, capture=[LAYERS - 1], threads=1)
    states, logits = target.feed(some_tokens(150), outputs=40)
    assert states.shape == (150, HIDDEN)
    norm = next(t.data for t in gguf.GGUFReader(path).tensors if t.name == "output_norm.weight")
    normed = states[-40:] / np.sqrt(np.mean(states[-40:] ** 2, -1, keepdims=True) + 1e-6) * norm
    expected = normed @ target_io(path)[1].T
    if architecture == "gemma4":
        expected = 30 * np.tanh(expected / 30)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_target_rewinds_to_any_length(architecture, pair):
    target = dg.Target(pair(architecture)[0], threads=1, cache_type="f32")
    _, expected = target.feed(PROMPT, len(PROMPT))
    for length in (20, 3, 12, 0):
        target.rewind(length)
        _, logits = target.feed(PROMPT[length:], len(PROMPT) - length)
        np.testing.assert_allclose(logits, expected[length:], rtol=0, atol=2e-3)


def test_a_split_target_gives_the_same_text(pair, engine):
    target, draft = pair(splits=3)
    assert answer(dg.Engine(target, draft, threads=1)).tokens == answer(engine).tokens


def test_hub_names_load(pair, engine):
    files = dict(zip(["owner/repo/t.gguf", "owner/repo/d.gguf"], pair(), strict=True))
    with mock.patch("dflash_gguf.runtime.loading.load.resolve_gguf", lambda name, **_: files[name]):
        assert answer(dg.Engine(*files, threads=1)).tokens == answer(engine).tokens
