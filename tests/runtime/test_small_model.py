"""An ordinary model as the draft. A target that drafts for itself is always right."""

import itertools

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.proposers.protocol import DraftBudget
from support.checkpoints import refused
from support.commands import invoke
from support.engines import scheduler_of
from support.gguf_edit import Gguf
from support.native import needs_our_kernels
from support.scripts import some_tokens
from support.targets import HIDDEN, Q8_0, VOCAB

pytestmark = needs_our_kernels
PROMPT = some_tokens(21)
KINDS = ("llama", "gemma4", "qwen35", "qwen3next")


@pytest.mark.parametrize("architecture", KINDS)
def test_rounds_are_those_of_a_loop_over_two_targets(architecture, pair):
    # The same weights at another precision agree on most tokens.
    (target, _), (small, _) = pair(architecture), pair(architecture, type=Q8_0)
    options = {"max_tokens": 120, "temperature": 0.3, "seed": 1}
    truth = dg.Engine(target, threads=1, width=1).generate(PROMPT, **options).tokens
    reader = dg.Target(small, threads=1)
    reader.feed(PROMPT)
    hits = [reader.feed([a])[1].argmax() == b for a, b in itertools.pairwise(truth)]
    expected = []
    while hits:
        expected.append(min([*hits[:4], False].index(False) + 1, len(hits)))
        hits = hits[expected[-1] :]
    assert len(set(expected)) > 3

    engine = dg.Engine(target, small, threads=1, width=5)
    for _ in range(2):
        result = engine.generate(PROMPT, **options)
        assert (result.tokens, result.stats.round_lengths) == (truth, expected)


@pytest.mark.parametrize("vocab", [VOCAB - 100, VOCAB + 100])
@pytest.mark.parametrize("architecture", KINDS)
def test_any_kind_drafts_for_any_other_whatever_its_padding(architecture, vocab, pair):
    target, small = pair()[0], pair(architecture, vocab=vocab, layers=2)[0]
    prompt = [*PROMPT, VOCAB - 1]
    truth = dg.Engine(target, threads=1, width=1).generate(prompt, max_tokens=30).tokens
    engine = dg.Engine(target, small, threads=1)
    for width in ("auto", 4):
        assert engine.generate(prompt, max_tokens=30, width=width).tokens == truth


def test_a_long_prompt_is_read_a_chunk_a_round(pair):
    target, _ = pair()
    result = dg.Engine(target, target, threads=1, width=4).generate(some_tokens(600), max_tokens=11)
    assert result.stats.round_lengths == [1, 1, 4, 4]


@pytest.mark.parametrize(("second", "free_rows", "guesses"), [(0, 3, 3), (0, 6, 6), (1e9, 6, 1)])
def test_it_guesses_while_the_next_guess_pays(second, free_rows, guesses, pair):
    target, _ = pair()
    engine = dg.Engine(target, target, threads=1)
    stream, scheduler = engine.stream(PROMPT), scheduler_of(engine)
    next(stream)
    (sequence,) = scheduler.sequences
    budget = DraftBudget(second, [0.0] * free_rows + [0.9] * 9, lambda *_: 0.9)
    after, path = scheduler.draft.propose([sequence], budget).guesses[sequence], ()
    while choices := after(path):
        path += (choices[0][0],)
    assert len(path) == guesses


def test_one_that_is_not_finite_is_dropped_with_a_warning(pair, engine, tmp_path):
    file = Gguf.read(pair()[0]).tensor("blk.0.ffn_norm.weight", np.full(HIDDEN, np.nan, "f4"))
    broken = dg.Engine(pair()[0], file.write(tmp_path / "nan.gguf"), threads=1, width=4)
    with pytest.warns(dg.DFlashWarning, match="nan.gguf.*not finite"):
        tokens = broken.generate(PROMPT, max_tokens=9).tokens
    assert tokens == engine.generate(PROMPT, max_tokens=9).tokens


def codes(report):
    return [finding.code for finding in report.findings]


def test_validate_passes_a_sibling_and_warns_of_its_size(pair):
    target, small = pair()[0], pair(type=Q8_0, layers=2)[0]
    report = dg.validate_draft(small, target, strict=True)
    assert (report.ok, report.dialect, codes(report)) == (True, "small-model", [])
    assert [name for name, status in report.engines.items() if status != "ok"] == ["lucebox"]
    assert codes(dg.validate_draft(target, target)) == ["P024"]
    assert not dg.validate_draft(small, target, engine="lucebox").ok


def test_another_vocabulary_is_refused_by_validate_and_at_load(pair, tmp_path):
    target, small = pair()[0], pair(type=Q8_0, layers=2)[0]
    tokens = [f"other{n}" for n in range(VOCAB)]
    renamed = Gguf.read(small).key("tokenizer.ggml.tokens", tokens).write(tmp_path / "other.gguf")
    for code, draft in (("P002", pair(vocab=700, layers=1, type=Q8_0)[0]), ("P004", renamed)):
        report = dg.validate_draft(draft, target, header_only=True)
        assert code in codes(report)
        assert (report.engines["llama.cpp"], report.engines["ik"]) == ("refused", "degraded")
        with refused(f"{code}.*own family"):
            dg.Engine(target, draft)


def test_a_damaged_one_is_named_as_the_draft(pair, tmp_path):
    damaged = Gguf.read(pair()[0]).drop("blk.1.ffn_up.weight").write(tmp_path / "small.gguf")
    (failure,) = dg.validate_draft(damaged, pair()[0]).failures
    assert "cannot load the draft" in failure.message
    with refused(r"small\.gguf"):
        dg.Engine(pair()[0], damaged)


def test_the_probe_measures_agreement(pair):
    target = pair()[0]
    itself = dg.validate_draft(target, target, probe=True, threads=1)
    assert itself.ok and itself.probe.tokens_per_round > 7.5
    stranger = invoke("validate", pair(seed=1)[0], "--target", target, "--probe", "--threads", 1)
    assert stranger.exit_code == 1
    assert "L001" in stranger.stdout and "not finite" not in stranger.stdout


def test_a_drafter_takes_only_dflash(pair):
    with refused("no DFlash draft"):
        dg.Drafter(pair()[0], pair()[0])
