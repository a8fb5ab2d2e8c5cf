"""Our graph of the draft against the float reference, for every feature."""

import warnings
from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import dequantize

import dflash_gguf as dg
from dflash_gguf.convert.conversion import WRITABLE_DIALECTS
from dflash_gguf.convert.types import RECIPES
from dflash_gguf.cython_ext.block import BlockGraph
from dflash_gguf.formats.draft.dialects import DIALECTS
from support import authors, reference
from support.checkpoints import raw, stored
from support.drafts import FEATURES, draft_weights, write_checkpoint
from support.engines import scheduler_of
from support.gguf_edit import Gguf, draft_gguf
from support.targets import target_io

ANCHOR = 300
POSITIONS = [*range(100, 110), *range(112, 122)]
TOLERANCES = {"f32": 5e-4, "f16": 0.03, "q8_0": 0.5}


def features(spec, rows=20):
    return np.random.default_rng(0).normal(size=(rows, spec.feature_size)).astype(np.float32)


def load(target, draft, spec, positions=POSITIONS, **options):
    drafter = dg.Drafter(draft, target, **{"threads": 1, "cache_type": "f32"} | options)
    drafter.append(features(spec), positions)
    return drafter


def expect(target, spec, width=8, weights=None):
    weights = weights or draft_weights(spec)
    return reference.propose(
        spec, weights, *target_io(target), features(spec), POSITIONS, ANCHOR, width
    )


def check(drafter, expected, tolerance, width=8):
    tokens, logits = drafter.propose(ANCHOR, width=width), drafter.logits(ANCHOR, width=width)
    if tolerance <= TOLERANCES["f32"]:
        assert tokens == expected.tokens
    # Rounding may tip a chain head's choice, which changes the slots after it.
    rows = 1 + next((i for i, t in enumerate(tokens) if t != expected.tokens[i]), width)
    np.testing.assert_allclose(logits[:rows], expected.logits[:rows], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", FEATURES)
def test_every_feature_cache_type_and_kernel(name, pair, subtests):
    spec, (target, draft) = FEATURES[name].spec, pair("llama", name)
    expected = expect(target, spec)
    for cache_type, tolerance in TOLERANCES.items():
        for flash in (True, False):
            for kernels in ("auto", "ggml"):
                options = {"cache_type": cache_type, "flash_attention": flash, "kernels": kernels}
                # ggml's two GELUs come from tables of f16.
                least = 0.03 if spec.activation != "silu" else 0
                with subtests.test(**options):
                    check(load(target, draft, spec, **options), expected, max(tolerance, least))


@pytest.mark.parametrize("name", FEATURES)
def test_ranking_on_a_device_gives_the_same_guesses(name, pair):
    spec, (target, draft) = FEATURES[name].spec, pair("llama", name)
    model = scheduler_of(dg.Engine(target, draft, threads=1, parallel=2)).draft.model

    def guesses(on_device, inputs):
        model.wipe()
        model._graphs.clear()
        for cache, rows in zip(model.caches, inputs, strict=True):
            cache.append(rows, POSITIONS)
        with mock.patch(
            "dflash_gguf.runtime.proposers.dflash.model.BlockGraph",
            lambda *args, **options: BlockGraph(*args, **options | {"rank_on_device": on_device}),
        ):
            return model.blocks(model.caches, 8).propose([ANCHOR, ANCHOR + 1], [122, 122], 3)

    inputs = features(spec), -features(spec)
    np.testing.assert_allclose(guesses(True, inputs), guesses(False, inputs), rtol=0, atol=1e-5)
    if spec.variant == "dflash" and not spec.lattice:
        assert guesses(True, [np.nan * rows for rows in inputs]) == [None, None]


@pytest.mark.parametrize("name", [name for name, case in FEATURES.items() if case.authors])
def test_a_converted_checkpoint_computes_what_the_authors_do(name, pair, tmp_path):
    spec, (target, _) = FEATURES[name].spec, pair()
    checkpoint, positions = write_checkpoint(tmp_path / "source", name), range(100, 120)
    draft = convert(checkpoint, target, tmp_path, type="f32")
    expected = authors.propose(checkpoint, *target_io(target), features(spec), positions, ANCHOR, 8)
    tolerance = 0.03 if spec.activation == "gelu_tanh" else TOLERANCES["f32"]
    check(load(target, draft, spec, positions), expected, tolerance)


def convert(checkpoint, target, folder, **options):
    with warnings.catch_warnings(action="ignore", category=dg.DFlashWarning):
        return dg.convert_model(
            checkpoint, target, folder / "draft.gguf", allow_unsupported=True, force=True, **options
        )


@pytest.mark.parametrize("name", FEATURES)
def test_every_dialect_computes_the_same(name, pair, tmp_path, subtests):
    spec, (target, _) = FEATURES[name].spec, pair()
    checkpoint = write_checkpoint(tmp_path / "source", name)
    expected = load(*pair("llama", name), spec).logits(ANCHOR)
    for dialect in WRITABLE_DIALECTS:
        with subtests.test(dialect):
            draft = convert(checkpoint, target, tmp_path, type="f32", dialect=dialect)
            actual = load(target, draft, spec).logits(ANCHOR)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kernels", ["auto", "ggml"])
@pytest.mark.parametrize("name", ["dflash2", "dspark_rnn_confidence", "laguna", "lilicorr"])
def test_every_weight_type(name, kernels, pair, tmp_path, subtests):
    spec, (target, _) = FEATURES[name].spec, pair()
    checkpoint = write_checkpoint(tmp_path / "source", name)
    for recipe in RECIPES:
        draft = convert(checkpoint, target, tmp_path, type=recipe)
        weights = {
            role: dequantize(np.frombuffer(data, np.uint8), kind).reshape(shape)
            for role, (kind, shape, data) in raw(stored(draft)).items()
        }
        with subtests.test(recipe):
            drafter = load(target, draft, spec, kernels=kernels)
            check(drafter, expect(target, spec, weights=weights), 0.8)


@pytest.mark.parametrize(
    "name", ["plain", "bidirectional_sliding", "dflash2", "dspark_rnn_confidence", "lilicorr"]
)
def test_any_width(name, pair):
    spec, (target, draft) = FEATURES[name].spec, pair("llama", name)
    drafter = load(target, draft, spec)
    for width in (2, 3, 16, 64, *range(4, 12), 2):
        check(drafter, expect(target, spec, width), TOLERANCES["f32"], width)


def ranked(target, draft, choices):
    """A block's best tokens with their probabilities, which `Drafter` does not give."""
    model = scheduler_of(dg.Engine(target, draft, threads=1, cache_type="f32")).draft.model
    model.caches[0].append(features(model.spec), POSITIONS)
    return model.blocks(model.caches, 8).propose([ANCHOR], [POSITIONS[-1] + 1], choices)[0]


@pytest.mark.parametrize(
    "name", [name for name in FEATURES if "confidence" in name or "lilicorr" in name]
)
def test_a_confidence_head_rates_the_guesses(name, pair):
    spec, (target, draft) = FEATURES[name].spec, pair("llama", name)
    guesses = ranked(target, draft, 1)
    rated = [slot[0][1] for slot in guesses]
    np.testing.assert_allclose(rated, expect(target, spec).confidence, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        *("biases", "sinks", "own_embedding_and_head", "dflash2", "laguna"),
        *("dspark_reduced", "dspark_gated_confidence", "dspark_rnn_confidence"),
        *("gemma4", "capture_norms", "lilicorr"),
    ],
)
def test_every_tensor_changes_the_output(name, pair, tmp_path):
    spec, (target, draft) = FEATURES[name].spec, pair("llama", name)

    def output(path):
        return np.array(ranked(target, path, 2))

    original = output(draft)
    for role, values in draft_weights(spec, seed=1).items():
        file = Gguf.read(draft).tensor(DIALECTS["llama.cpp"].tensor_names(spec)[role], values)
        assert abs(output(file.write(tmp_path / "changed.gguf")) - original).max() > 1e-3, role


@pytest.mark.parametrize("name", ["plain", "sliding_and_full", "yarn"])
def test_shifting_every_position_changes_nothing(name, pair):
    spec, files = FEATURES[name].spec, pair("llama", name)
    near, far = (load(*files, spec, np.add(POSITIONS, shift)) for shift in (0, 16000))
    np.testing.assert_allclose(far.logits(ANCHOR), near.logits(ANCHOR), rtol=0, atol=0.03)


@pytest.mark.parametrize("options", [{"tied": True}, {"type": Type.Q8_0}, {"splits": 3}], ids=str)
def test_the_targets_tables_are_borrowed_as_they_are_stored(options, pair):
    spec, (target, draft) = FEATURES["plain"].spec, pair(**options)
    whole = pair()[0] if "splits" in options else target
    check(load(target, draft, spec), expect(whole, spec), 0.2 if "type" in options else 5e-4)


def test_the_early_llama_cpp_dialect_runs(pair, tmp_path):
    spec, (target, _) = FEATURES["plain"].spec, pair()
    draft = draft_gguf(target, dialect="llama.cpp-early").write(tmp_path / "draft.gguf")
    check(load(target, draft, spec), expect(target, spec), TOLERANCES["f32"])


def test_poolsides_own_laguna_file_runs(pair, tmp_path):
    spec, (target, _) = FEATURES["laguna"].spec, pair()
    norms = [f"dflash_aux_hidden_norm.{i}.weight" for i in (0, 1)]
    stacked = np.stack([draft_weights(spec)[f"capture_norm.{i}"] for i in (0, 1)])
    file = draft_gguf(target, spec).drop(*norms, ".dflash.laguna", ".attention.causal")
    file.key(".decoder_arch", "laguna").tensor("enc.aux_norm.weight", stacked)
    draft = file.write(tmp_path / "poolside.gguf")
    assert dg.validate_draft(draft, target, strict=True).ok
    for path in (draft, convert(draft, target, tmp_path, dialect="ik")):
        check(load(target, path, spec), expect(target, spec), TOLERANCES["f32"])


@pytest.mark.parametrize("dialect", [None, "llama.cpp", "ik"])
def test_the_scales_of_a_drafts_matrices_are_applied(dialect, pair, tmp_path):
    spec, (target, _) = FEATURES["gemma4"].spec, pair()
    file, names = draft_gguf(target, spec), DIALECTS["llama.cpp"].tensor_names(spec)
    for role, values in draft_weights(spec).items():
        if values.ndim == 2:
            file.tensor(names[role], values * 4)
            file.tensor(names[role].replace(".weight", ".scale"), np.float32([0.25]))
    draft = file.write(tmp_path / "scaled.gguf")
    if dialect:
        draft = convert(draft, target, tmp_path, dialect=dialect, type="f32")
    check(load(target, draft, spec), expect(target, spec), TOLERANCES["f32"])


def test_the_scorer_sees_the_newest_row_after_a_rewind(pair):
    spec, (target, draft) = FEATURES["lilicorr"].spec, pair("llama", "lilicorr")
    drafter = load(target, draft, spec)
    drafter.append(features(spec, 3) * 2, [130, 131, 132])
    drafter.propose(ANCHOR)
    drafter.rewind(130)
    check(drafter, expect(target, spec), TOLERANCES["f32"])
