"""An ordinary model as the draft. A target that drafts for itself is always right."""

import itertools
from unittest import mock

import numpy as np
import psutil
import pytest

import dflash_gguf as dg
from dflash_gguf.cython_ext.kernels import instruction_sets
from dflash_gguf.runtime.proposers.correction import Correction, Scored
from dflash_gguf.runtime.proposers.protocol import FREE, DraftBudget
from dflash_gguf.runtime.proposers.small_model import proposer
from dflash_gguf.runtime.proposers.stepwise import DraftChain
from support.checkpoints import refused
from support.commands import invoke
from support.engines import scheduler_of
from support.gguf_edit import Gguf
from support.native import needs_our_kernels
from support.scripts import some_tokens
from support.targets import HIDDEN, Q8_0, VOCAB, target_io

pytestmark = needs_our_kernels
PROMPT = some_tokens(21)
NEAR_TIE = 0.05
KINDS = ("llama", "gemma4", "qwen35", "qwen3next")


@pytest.mark.parametrize("architecture", KINDS)
def test_rounds_are_those_of_a_loop_over_two_targets(architecture, pair):
    # The same weights at another precision agree on most tokens.
    (target, _), (small, _) = pair(architecture), pair(architecture, type=Q8_0)
    options = {"max_tokens": 120, "temperature": 0.3, "seed": 1}
    # VNNI rounds Q8_0's activations to 8 bits, which tips wider ties than these.
    setup = {"threads": 1, "kernels": "avx2" if "avx2" in instruction_sets() else "auto"}
    truth = dg.Engine(target, width=1, **setup).generate(PROMPT, **options).tokens
    reader = dg.Target(small, **setup)
    reader.feed(PROMPT)
    rows = [(reader.feed([a])[1][0], b) for a, b in itertools.pairwise(truth)]
    # By how much each token beats the next best. Our own pass may tip a near tie the other way.
    leads = [row[token] - np.delete(row, token).max() for row, token in rows]

    engine = dg.Engine(target, small, width=5, **setup)
    for _ in range(2):
        result, left = engine.generate(PROMPT, **options), leads
        assert result.tokens == truth
        assert len(set(result.stats.round_lengths)) > 3
        for length in result.stats.round_lengths:
            (*accepted, last), left = left[:length], left[length:]
            assert all(lead > -NEAR_TIE for lead in accepted)
            assert last < NEAR_TIE or length == 5 or not left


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


class Judge:
    """Each guess of the draft has one chance, and the lookup offers `copies` if there are any."""

    def __init__(self, copies=()):
        self.copies = copies

    def best(self, path, drafted):
        if drafted:
            return drafted[0][0], 0.9
        return (self.copies[len(path)], 0.7) if len(path) < len(self.copies) else None


def after_prompt(target, prompt, draft=None, **options):
    """A sequence that has its first token, and its draft. The stream must be kept."""
    engine = dg.Engine(target, draft or target, threads=1, **options)
    stream, scheduler = engine.stream(prompt), scheduler_of(engine)
    next(stream)
    return stream, scheduler.sequences[0], scheduler.draft


def guesses(draft, sequence, second=0, free_rows=3, reading=0, copies=()):
    budget = DraftBudget(second, [0.0] * free_rows + [0.9] * 9, {sequence: Judge(copies)}, reading)
    after, path = draft.propose([sequence], budget).guesses[sequence], ()
    while choices := after(path):
        path += (choices[0][0],)
    return path


@pytest.mark.parametrize(("second", "free_rows", "count"), [(0, 3, 3), (0, 6, 6), (1e9, 6, 1)])
def test_it_guesses_while_the_next_guess_pays(second, free_rows, count, pair):
    _stream, sequence, draft = after_prompt(pair()[0], PROMPT)
    assert len(guesses(draft, sequence, second, free_rows)) == count


def test_a_pass_that_reads_the_lookups_guesses_too_makes_several(pair):
    truth = dg.Engine(pair()[0], threads=1).generate(PROMPT, max_tokens=4).tokens[1:]
    for copies, passes in (((), 3), (truth, 1), ([truth[0], 7], 2)):
        _stream, sequence, draft = after_prompt(pair()[0], PROMPT)
        draft.catch_up([DraftChain(sequence, FREE)], FREE)
        with mock.patch.object(draft.model, "run", wraps=draft.model.run) as run:
            assert (list(guesses(draft, sequence, copies=copies)), run.call_count) == (
                truth,
                passes,
            )


@pytest.mark.parametrize(("reading", "first", "last"), [(0, 10, 14), (7, 30, 40), (99, 201, 0)])
def test_it_reads_as_much_of_a_prompt_as_the_budget_pays_for(reading, first, last, pair):
    _stream, sequence, draft = after_prompt(pair()[0], some_tokens(200))
    draft._row_time.seconds, text = 0.1, sequence.tokens
    guesses(draft, sequence, second=0.999, free_rows=1, reading=reading)
    assert draft.model.slots[0].tokens == text[:first] + text[len(text) - last :]


def test_after_an_excerpt_a_fixed_width_reads_the_whole_text(pair):
    engine, prompt = dg.Engine(pair()[0], pair()[0], threads=1), some_tokens(200)
    scheduler_of(engine).draft._row_time.seconds = 1e9
    engine.generate(prompt, max_tokens=9)
    assert len(scheduler_of(engine).draft.model.slots[0].tokens) < 100
    assert engine.generate(prompt, max_tokens=9, width=4).stats.round_lengths == [4, 4]


@pytest.mark.parametrize("architecture", KINDS)
def test_it_follows_a_text_that_outgrows_the_draft_context(architecture, pair):
    target = pair(architecture)[0]
    engine = dg.Engine(target, target, threads=1, width=4, draft_context=64)
    result = engine.generate(PROMPT, max_tokens=200)
    assert result.tokens == engine.generate(PROMPT, max_tokens=200, width=1).tokens
    assert result.stats.round_lengths[:9] == [4] * 9
    assert result.stats.accepted_guesses + result.stats.rejected_guesses > 200


def test_it_keeps_no_more_of_an_earlier_text_than_the_target_may_reuse(pair):
    engine, secret = dg.Engine(pair()[0], pair()[0], threads=1, width=3), some_tokens(100)
    engine.generate(secret, max_tokens=5)
    result = engine.generate([*secret[:90], 7], max_tokens=1)
    assert len(scheduler_of(engine).draft.model.slots[0].tokens) == result.stats.cached_tokens == 64


def test_the_last_mistake_tips_the_next_guess():
    ids = np.arange(4, dtype=np.int32)
    # The target chose token 0, thought far more of token 2 than the draft did, and lacks token 3.
    before, target = Scored(ids, np.float32([-3, 0, -9, -9])), np.float32([0, -1, -1])
    correction = Correction(before, target, np.int32([0, 1, 2, -1]), anchor=0)
    level = Scored(ids, np.zeros(4, np.float32))
    near, far = correction.apply(level, 0), correction.apply(level, 2)
    assert near[2] > near[1] + 2 and near[0] == near[3] == 0
    assert 0 < far[2] < near[2] / 2


def test_both_models_logits_reach_the_correction(pair):
    target, small = pair()[0], pair(seed=1)[0]
    _stream, sequence, draft = after_prompt(target, PROMPT, small)
    with mock.patch.object(proposer, "Correction", wraps=Correction) as made:
        guesses(draft, sequence)
    own, theirs, _, anchor = made.call_args.args
    np.testing.assert_allclose(own.logits, dg.Target(small).feed(PROMPT)[1][0], atol=0.1)
    np.testing.assert_array_equal(theirs, dg.Target(target, threads=1).feed(PROMPT)[1][0])
    assert anchor == sequence.tokens[-1]


def test_one_that_is_not_finite_is_dropped_with_a_warning(pair, engine, tmp_path):
    file = Gguf.read(pair()[0]).tensor("blk.0.ffn_norm.weight", np.full(HIDDEN, np.nan, "f4"))
    broken = dg.Engine(pair()[0], file.write(tmp_path / "nan.gguf"), threads=1, width=4)
    with pytest.warns(dg.DFlashWarning, match="nan.gguf.*not finite"):
        tokens = broken.generate(PROMPT, max_tokens=9).tokens
    assert tokens == engine.generate(PROMPT, max_tokens=9).tokens


def test_a_nan_among_the_targets_logits_does_not_reach_the_planner(pair, tmp_path):
    _, head = target_io(pair()[0])
    head[VOCAB - 1] = np.nan
    target = Gguf.read(pair()[0]).tensor("output.weight", head).write(tmp_path / "nan.gguf")
    truth = dg.Engine(target, threads=1, width=1).generate(PROMPT, max_tokens=20).tokens
    assert dg.Engine(target, pair()[0], threads=1).generate(PROMPT, max_tokens=20).tokens == truth


def test_it_keeps_few_files_open(pair):
    with dg.Engine(pair()[0], threads=1):
        before = psutil.Process().num_fds()
        with dg.Engine(pair()[0], pair()[0], threads=1):
            assert psutil.Process().num_fds() < before + 10


def codes(report):
    return [finding.code for finding in report.findings]


def test_validate_passes_a_sibling_and_warns_of_its_size(pair):
    target, small = pair()[0], pair(type=Q8_0, layers=2)[0]
    report = dg.validate_draft(small, target, strict=True)
    assert (report.ok, report.dialect, codes(report)) == (True, "small-model", [])
    assert [name for name, status in report.engines.items() if status != "ok"] == ["lucebox"]
    assert codes(dg.validate_draft(target, target)) == ["P024"]
    assert not dg.validate_draft(small, target, engine="lucebox").ok


def test_the_same_number_of_other_tokens_is_another_vocabulary(pair, tmp_path):
    target, small = pair()[0], pair(type=Q8_0, layers=2)[0]
    tokens = [f"other{n}" for n in range(VOCAB)]
    renamed = Gguf.read(small).key("tokenizer.ggml.tokens", tokens).write(tmp_path / "other.gguf")
    report = dg.validate_draft(renamed, target, header_only=True)
    assert ("P025" in codes(report), report.engines["llama.cpp"]) == (True, "refused")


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
