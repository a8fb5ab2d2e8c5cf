"""A draft's shared pass and its trimmed head compute the same numbers as the long way."""

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.proposers.shortlist import Shortlist
from support.drafts import FEATURES
from support.engines import scheduler_of
from support.native import needs_our_kernels


def filled(engine, lengths):
    """The engine's draft, with that many random rows in each of its caches."""
    model, rng = scheduler_of(engine).draft.model, np.random.default_rng(0)
    for cache, length in zip(model.caches, lengths, strict=True):
        features = rng.normal(size=(length, model.spec.feature_size))
        cache.append(features.astype(np.float32), range(length))
    return model


@pytest.mark.parametrize("case", FEATURES)
def test_blocks_that_share_a_pass_guess_what_they_do_alone(case, open_engine):
    anchors, lengths = [300, 72, 411], [9, 150, 1]
    model = filled(open_engine("llama", case, parallel=3), lengths)
    together = model.blocks(model.caches, 5).propose(anchors, lengths, 3)
    for cache, anchor, length, block in zip(model.caches, anchors, lengths, together, strict=True):
        (alone,) = model.blocks([cache], 5).propose([anchor], [length], 3)
        np.testing.assert_allclose(block, alone, rtol=0, atol=2e-3)


@needs_our_kernels
def test_the_trimmed_head_ranks_its_tokens_as_the_whole_head_does(pair):
    model = filled(dg.Engine(*pair(vocab=20_000), threads=1, parallel=2), [9, 9])
    wholes, shortlists = [], [Shortlist(20_000), Shortlist(20_000)]
    head_rows = shortlists[0].head_rows
    for cache, shortlist in zip(model.caches, shortlists, strict=True):
        graph = model.blocks([cache], 4)
        graph.propose([5], [9], 1)
        wholes.append(graph.logits())
        shortlist.follow((head_rows + wholes[-1][:, head_rows:].argmax(axis=1)).tolist())

    extras = [shortlist.extra for shortlist in shortlists]
    blocks = model.blocks(model.caches, 4, head_rows).propose([5, 5], [9, 9], 4, extras)
    for block, whole, extra in zip(blocks, wholes, extras, strict=True):
        listed = np.array([*range(head_rows), *extra])
        assert set(extra) & {token for slot in block for token, _ in slot}
        for slot, row in zip(block, whole[:, listed], strict=True):
            best, weights = np.argsort(-row)[:4], np.exp(row - row.max())
            assert [token for token, _ in slot] == listed[best].tolist()
            assert [p for _, p in slot] == pytest.approx(weights[best] / weights.sum(), rel=1e-3)


def test_the_shortlist_covers_recent_tokens_and_gives_way_when_it_keeps_missing():
    shortlist, text = Shortlist(100_000), [5, 90_000, 7, 90_000, 80_000]
    shortlist.follow(text)
    assert (shortlist.extra, shortlist.useful) == ([90_000, 80_000], True)
    shortlist.follow([*text, *range(50_000, 50_200)])
    assert shortlist.extra == list(range(50_200 - Shortlist.EXTRA_ROWS, 50_200))
    assert not shortlist.useful
    assert not Shortlist(10_000).useful


def test_guesses_fit_at_the_end_of_a_context_that_was_opened_for_plain_decoding(open_engine):
    with open_engine(width=1, context=256) as engine:
        prompt = [40, 41, 42, 43] * 60
        drafted = engine.generate(prompt, width="auto")
        assert drafted.finish_reason == "context"
        assert drafted.tokens == engine.generate(prompt).tokens


def test_plain_decoding_captures_nothing(engine):
    engine.generate([300] * 9, max_tokens=5, width=1)
    scheduler = scheduler_of(engine)
    assert scheduler.target.context.missing_layers() == [
        *scheduler.draft.model.spec.target_layer_ids
    ]
    assert scheduler.draft.model.caches[0].end == 0
