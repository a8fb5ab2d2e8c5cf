"""Padded passes and the trimmed head compute the same numbers as the long way."""

import numpy as np
import pytest

from dflash_gguf.runtime.devices import own_kernels_work
from dflash_gguf.runtime.loading import load_decoder
from dflash_gguf.runtime.options import Setup
from dflash_gguf.runtime.shortlist import Shortlist
from dflash_gguf.runtime.tree import Tree

pytestmark = pytest.mark.skipif(not own_kernels_work(), reason="needs the AVX2 kernels")


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "gemma4", "gpt-oss", "qwen2"])
def test_padding_changes_no_bit_of_the_real_rows(pair, architecture):
    target = load_decoder(*pair(architecture), Setup(threads=2), "auto").target
    assert target.context.skips_padding
    target.extend(list(range(40, 60)))

    def run(rows, varying):
        target.verify([], Tree.chain(range(70, 70 + rows), varying))
        logits = [target.context.copy_logits(row) for row in range(rows)]
        seen = np.hstack([logits, target.context.features(range(rows))])
        target.keep(1)
        target.rewind(20)
        return seen

    for rows in (3, 7, 1, 5, 13, 2):
        np.testing.assert_array_equal(run(rows, True), run(rows, False))


def test_the_trimmed_head_ranks_its_tokens_as_the_whole_head_does(pair):
    draft = load_decoder(*pair(vocab=20_000), Setup(threads=1), "auto").draft
    features = np.random.default_rng(0).normal(size=(9, draft.spec.feature_size))
    draft.append(features.astype(np.float32), range(9))
    draft.propose(5, 9, 4)
    whole = draft.block(4).logits()
    shortlist = Shortlist(20_000)
    beyond = shortlist.head_rows + whole[:, shortlist.head_rows :].argmax(axis=1)
    shortlist.add(beyond.tolist())
    listed = np.array([*range(shortlist.head_rows), *shortlist.extra])

    guesses = draft.propose(5, 9, 4, 4, shortlist)
    assert set(shortlist.extra) & {token for slot in guesses for token, _ in slot}
    for slot, row in zip(guesses, whole[:, listed], strict=True):
        best, weights = np.argsort(-row)[:4], np.exp(row - row.max())
        assert [token for token, _ in slot] == listed[best].tolist()
        assert [p for _, p in slot] == pytest.approx(weights[best] / weights.sum(), rel=1e-3)


def test_padding_fits_at_the_end_of_a_context_that_was_opened_for_plain_decoding(open_engine):
    with open_engine(width=1, context=256) as engine:
        prompt = [40, 41, 42, 43] * 60
        drafted = engine.generate(prompt, width="auto")
        assert drafted.finish_reason == "context"
        assert drafted.tokens == engine.generate(prompt).tokens
