"""The float reference agrees with the authors and libllama, and the drafts can expose faults."""

import itertools

import numpy as np
import pytest

from dflash_gguf.convert import convert_model
from support import authors, llama_peer, reference
from support.drafts import FEATURES, draft_weights, write_checkpoint
from support.targets import target_io, write_target

ANCHOR = 300
POSITIONS = np.arange(100, 120)
# The cases that the authors' code lacks and libllama runs.
IN_LIBLLAMA = [
    "sinks",
    "partial_rotary",
    "value_scale",
    "own_embedding",
    "own_head",
    "own_embedding_and_head",
    "reduced_vocabulary",
    "dspark",
    "dspark_confidence",
    "dspark_reduced",
    "llama3_rope",
    "unrotated_layer",
    "gemma4",
]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target") / "target.gguf")


@pytest.fixture(scope="module")
def io(target):
    return target_io(target)


def features(spec):
    return np.random.default_rng(0).normal(size=(len(POSITIONS), spec.feature_size))


def propose(spec, io, weights=None, width=8):
    weights = weights or draft_weights(spec)
    return reference.propose(spec, weights, *io, features(spec), POSITIONS, ANCHOR, width)


def distance(a, b):
    """How far apart two proposals are: at least 1 if their shapes or tokens differ."""
    if a.tokens != b.tokens or (a.confidence is None) != (b.confidence is None):
        return 1.0
    gap = abs(np.nan_to_num(a.logits) - np.nan_to_num(b.logits)).max()
    return gap if a.confidence is None else max(gap, abs(a.confidence - b.confidence).max())


@pytest.mark.parametrize("width", [3, 8])
@pytest.mark.parametrize("name", [name for name, case in FEATURES.items() if case.authors])
def test_reference_equals_the_authors_code(name, width, io, tmp_path):
    spec = FEATURES[name].spec
    checkpoint = write_checkpoint(tmp_path, name)
    expected = authors.propose(checkpoint, *io, features(spec), POSITIONS, ANCHOR, width)
    actual = propose(spec, io, width=width)
    np.testing.assert_allclose(actual.logits, expected.logits, rtol=0, atol=2e-4)
    assert actual.tokens == expected.tokens


@pytest.mark.parametrize("name", IN_LIBLLAMA)
def test_reference_equals_libllama(name, target, io, tmp_path):
    spec = FEATURES[name].spec
    draft = convert_model(write_checkpoint(tmp_path, name), target, tmp_path / "d.gguf", type="f32")
    logits, confidence = llama_peer.block_outputs(
        draft, target, spec, features(spec), POSITIONS, ANCHOR, 8
    )
    actual = propose(spec, io)
    guesses = slice(0 if spec.sample_from_anchor else 1, None)
    np.testing.assert_allclose(actual.logits, logits[guesses], rtol=0, atol=2e-4)
    if confidence is not None:
        np.testing.assert_allclose(actual.confidence, confidence[guesses], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["lilicorr", "lilicorr_convolutions"])
def test_the_scorer_equals_libllamas(name, target, io, tmp_path):
    spec = FEATURES[name].spec
    draft = convert_model(write_checkpoint(tmp_path, name), target, tmp_path / "d.gguf", type="f32")
    tokens, chosen = llama_peer.lattice_path(draft, target, spec, features(spec), POSITIONS, ANCHOR)
    actual = propose(spec, io)
    assert actual.tokens == tokens
    np.testing.assert_allclose(actual.confidence, chosen, rtol=0, atol=1e-4)


def test_no_two_cases_compute_the_same(io):
    proposals = {name: propose(case.spec, io) for name, case in FEATURES.items()}
    for a, b in itertools.combinations(proposals, 2):
        # The two GELUs are the closest pair.
        assert distance(proposals[a], proposals[b]) > 1e-3, (a, b)


@pytest.mark.parametrize("name", FEATURES)
def test_every_tensor_matters(name, io):
    spec = FEATURES[name].spec
    weights, others = draft_weights(spec), draft_weights(spec, seed=1)
    original = propose(spec, io)
    for role in weights:
        assert distance(original, propose(spec, io, weights | {role: others[role]})) > 1e-2, role


@pytest.mark.parametrize("name", ["dflash2", "dspark", "dspark_gated", "dspark_rnn", "lilicorr"])
def test_chain_heads_overrule_the_block(name, io):
    proposal = propose(FEATURES[name].spec, io)
    assert proposal.tokens != proposal.block_logits.argmax(-1).tolist()


def test_a_reduced_vocabulary_scores_only_its_own_ids(io):
    spec = FEATURES["dspark_reduced"].spec
    for row in propose(spec, io).logits:
        np.testing.assert_array_equal(np.flatnonzero(np.isfinite(row)), draft_weights(spec)["d2t"])
