"""The trainer's graph, loss and optimiser, each against a plain statement of it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dflash_gguf.formats.checkpoint.config import Config
from dflash_gguf.formats.checkpoint.zlab_config import spec_of, zlab_config
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.train import loss, model, optimizer
from dflash_gguf.train.dataset import Spans
from dflash_gguf.train.design import design_draft
from dflash_gguf.train.initial import initial_weights
from dflash_gguf.train.model import DraftNetwork
from support import reference
from support.drafts import FEATURES, draft_weights
from support.targets import LAYERS, VOCAB, target_io
from support.training import as_recording, recorded

CONTEXT, ANCHORS = 12, 5
TRAINABLE = [
    name
    for name, case in FEATURES.items()
    if case.spec == spec_of(Config(name, zlab_config(case.spec, LAYERS)))
]


@pytest.fixture(scope="module")
def recording(target, tmp_path_factory):
    # The texts have fewer rows before their answers than a span shows.
    return as_recording(tmp_path_factory.mktemp("shards"), recorded(target, 6, window=7))


def first_batch(spec, target, recording):
    draft = DraftNetwork(
        spec, read_target(target), CONTEXT, ANCHORS, torch.device("cpu"), torch.float32
    )
    spans = Spans(recording, CONTEXT, ANCHORS, spec.block_size)
    first, second, *_, last = spans.in_order(recording.texts[1])
    batch = draft.batch(spans.read([first, second, last]))
    weights = {role: torch.tensor(values) for role, values in draft_weights(spec).items()}
    return draft, batch, draft.hidden(weights, batch)


def test_the_kinds_of_draft_that_can_be_tuned():
    assert {"plain", "sliding_and_full", "yarn"} <= set(TRAINABLE)
    assert {"dflash2", "dspark", "sinks", "partial_rotary", "own_head"}.isdisjoint(TRAINABLE)


@pytest.mark.parametrize("name", TRAINABLE)
def test_each_anchor_gets_the_references_logits(name, target, recording):
    spec = replace(FEATURES[name].spec, target_layer_ids=(0, 2))
    draft, batch, hidden = first_batch(spec, target, recording)
    logits = (hidden @ draft.head.T * spec.logit_scale).numpy()
    weights, tables = draft_weights(spec), target_io(target)
    for span in range(2):
        for anchor in range(ANCHORS):
            rows = np.flatnonzero(batch.present[span, : CONTEXT + anchor])
            features, token = batch.features[span, rows].numpy(), int(batch.anchors[span, anchor])
            expected = reference.propose(spec, weights, *tables, features, rows + 100, token, 8)
            np.testing.assert_allclose(logits[span, anchor], expected.logits, rtol=0, atol=1e-3)


def plain_gradient(draft, batch, hidden):
    hidden = hidden.detach().requires_grad_()
    logits = hidden @ draft.head.T * draft.spec.logit_scale
    logprobs = logits.log_softmax(-1).gather(-1, batch.choices)
    soft = ((batch.logprobs / loss._TEMPERATURE).softmax(-1) * logprobs).sum(-1)
    each = -loss._SOFT * soft - (1 - loss._SOFT) * logprobs[..., 0]
    weights = loss.guess_weights(logprobs[..., 0].detach().exp(), batch)
    return torch.autograd.grad((each * weights).sum() / weights.sum(), hidden)[0]


@pytest.mark.parametrize("scale", [1, 0.3])
def test_the_gradient_is_that_of_the_whole_cross_entropy(scale, target, recording):
    spec = replace(FEATURES["plain"].spec, logit_scale=scale)
    draft, batch, hidden = first_batch(spec, target, recording)
    gradient = loss.Loss(draft, recording.token_counts(VOCAB)).gradient(hidden, batch)
    torch.testing.assert_close(gradient, plain_gradient(draft, batch, hidden), atol=1e-5, rtol=1e-3)
    assert not gradient[~batch.known].any()


def test_a_sample_of_the_rare_tokens_stands_for_them_all(target, recording, monkeypatch):
    for name, size in {"_COMMON": 200, "_SAMPLED": 200}.items():
        monkeypatch.setattr(loss, name, size)
    draft, batch, hidden = first_batch(FEATURES["plain"].spec, target, recording)
    hidden, sampled = hidden / 3, loss.Loss(draft, recording.token_counts(VOCAB))
    torch.manual_seed(0)
    mean = torch.stack([sampled.gradient(hidden, batch) for _ in range(50)]).mean(0)
    expected = plain_gradient(draft, batch, hidden)
    assert (mean - expected).norm() < 0.03 * expected.norm()


def test_a_guess_counts_by_what_it_can_still_win(target, recording):
    _, batch, _ = first_batch(FEATURES["plain"].spec, target, recording)
    chances = torch.zeros(batch.tokens.shape)
    chances[..., 0] = 1
    expected = [2 - 1 / 64, 1 - 1 / 64, 0.5 - 1 / 64]
    assert loss.guess_weights(chances, batch)[0, 0, :3].tolist() == expected
    # A sampled text left the target's choice at the second guess.
    batch.tokens[0, 0, 1] += 1
    assert loss.guess_weights(chances, batch)[0, 0, :4].tolist() == [*expected[:2], 0, 0]


@pytest.mark.parametrize("shape", [(64, 96), (96, 64), (384, 512)])
def test_an_update_is_nearly_orthogonal_in_each_band(shape):
    torch.manual_seed(0)
    gradient = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    update = optimizer.orthogonal(gradient)
    if shape[0] > shape[1]:
        gradient, update = gradient.T, update.T
    for band, ours in zip(gradient.split(192), update.split(192), strict=True):
        u, _, v = torch.linalg.svd(band, full_matrices=False)
        assert torch.linalg.matrix_norm(ours - u @ v, 2) < 0.35


def test_the_norms_gradient_is_that_of_finite_differences():
    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(0)).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: model._RmsNorm.apply(x, 0.1), x, eps=1e-3, atol=1e-3)


def test_a_new_drafts_first_guess_starts_out_looking_at_its_anchor(target, recording):
    spec = design_draft(read_target(target))
    draft, batch, _ = first_batch(replace(spec, target_layer_ids=(0, 2)), target, recording)
    rows = batch.features[batch.present]
    scale = rows.square().mean(0).rsqrt()
    weights, _ = initial_weights(draft, rows * scale, batch.anchors.flatten())
    weights["fc"] *= scale
    before = draft.hidden(weights, batch)[0, -1, 0]

    def change(**fields):
        return (draft.hidden(weights, replace(batch, **fields))[0, -1, 0] - before).norm()

    older = batch.features.clone()
    older[:, -8] = older[:, -9]
    assert change(anchors=batch.anchors.roll(1, 1)) > 10 * change(features=older)
