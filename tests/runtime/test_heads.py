"""Heads in the engine. `test_head_oracles.py` has their logits, and `test_batching.py` traffic."""

import random
import re
from unittest import mock

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.formats.errors import NativeError
from dflash_gguf.runtime.proposers.heads.base import HeadProposer
from support.checkpoints import refused
from support.engines import scheduler_of
from support.gguf_edit import Gguf
from support.heads import HEADS, Assistant, Eagle, recorded_steps, without_head
from support.interrupts import interrupt
from support.native import needs_our_kernels
from support.scripts import some_tokens
from support.targets import write_target
from support.tokenizer import EOS

PROMPT = some_tokens(20)


def steps_of(engine, prompt=PROMPT, **request):
    with recorded_steps() as steps:
        engine.generate(prompt, **{"max_tokens": 8} | request)
    return steps


def assert_same_steps(ours, theirs):
    assert ours
    assert [(s.text, s.path) for s in ours] == [(s.text, s.path) for s in theirs]
    np.testing.assert_allclose([s.logits for s in ours], [s.logits for s in theirs], atol=0.01)


def test_a_head_inside_the_target_is_the_draft_unless_another_is_given(heads, pair):
    target, _ = heads("inside")
    for draft, used in ((None, True), (target, True), ("none", False), (pair("qwen35")[1], False)):
        assert bool(steps_of(dg.Engine(target, draft, threads=1, width=3))) == used


def test_a_target_that_declares_a_head_and_lacks_it_runs(heads, tmp_path):
    target, _ = heads("inside")
    truth = dg.Engine(target, "none", threads=1).generate(PROMPT, max_tokens=9).tokens
    engine = dg.Engine(without_head(target).write(tmp_path / "t.gguf"), threads=1)
    assert (engine.generate(PROMPT, max_tokens=9).tokens, scheduler_of(engine).draft) == (
        truth,
        None,
    )


def test_a_target_runs_without_a_head_that_libllama_aborts_on(tmp_path):
    # Qwen3.5's graph takes only one layer.
    target = write_target(tmp_path / "t.gguf", "qwen35", mtp_layers=2)
    with pytest.warns(dg.DFlashWarning, match="its MTP head is not used.*aborts"):
        engine = dg.Engine(target, threads=1)
    assert len(engine.generate(PROMPT, max_tokens=5).tokens) == 5


@pytest.mark.parametrize(
    ("kind", "make", "said"),
    [
        ("own file", lambda head: Gguf.read(head).drop("blk.4.ffn_up_exps.weight"), "P027"),
        ("own file", lambda head: Gguf.read(head).drop("token_embd.weight"), "P027"),
        ("assistant", lambda _: Assistant(head=16), "P026"),
        ("assistant", lambda _: Assistant(target_hidden=96), "P001"),
        ("eagle3", lambda _: Eagle(inputs=(1, 2, 5)), "P005"),
        ("eagle3", lambda _: Eagle(hidden=32), "P009"),
        ("eagle3", lambda _: Assistant(), "P026"),
        ("eagle3", lambda head: Gguf.read(head).drop(".target_layers"), "not a usable head"),
    ],
)
def test_a_head_that_cannot_run_gets_one_error(kind, make, said, heads, tmp_path):
    target, head = heads(kind)
    made = make(head)
    bad = made.write(tmp_path / "bad.gguf", **{"tied": True} if isinstance(made, Assistant) else {})
    with refused(f"bad.gguf: .*{said}"):
        dg.Engine(target, bad, threads=1)
    if said.startswith("P0"):
        assert said in [finding.code for finding in dg.validate_draft(bad, target).failures]


def test_a_head_of_several_layers_guesses_once_with_each(heads):
    steps = steps_of(dg.Engine(*heads("several layers"), threads=1, width=8), max_tokens=20)
    assert {len(step.path) for step in steps} == {0, 1, 2}


@pytest.mark.parametrize("architecture", ["gpt-oss", "qwen2"])
def test_eagle_reads_the_last_layer_and_targets_without_taps(architecture, tmp_path):
    target = write_target(tmp_path / "t.gguf", architecture)
    engine = dg.Engine(target, Eagle((1, 2, 4)).write(tmp_path / "e.gguf"), threads=1, width=2)
    with mock.patch("dflash_gguf.runtime.proposers.heads.text.HeadText.append") as append:
        engine.generate(PROMPT, max_tokens=1)
    expected, _ = dg.Target(target, capture=[0, 1, 3], threads=1).feed(PROMPT)
    np.testing.assert_allclose(append.call_args.args[0], expected, atol=1e-3)


@needs_our_kernels
@pytest.mark.parametrize("kind", HEADS)
def test_auto_scores_a_trimmed_head_with_the_same_logits(kind, heads):
    files, prompt = heads(kind, vocab=20000), [*PROMPT, 19999]
    request = {"logit_bias": {300: 100}}
    trimmed, whole = (
        steps_of(dg.Engine(*files, threads=1, width=width), prompt, **request)[0]
        for width in ("auto", 2)
    )
    assert list(trimmed.ids) == [*range(8192), 19999]
    np.testing.assert_array_equal(trimmed.logits, whole.logits[trimmed.ids])


@needs_our_kernels
@pytest.mark.parametrize("kind", ["inside", "eagle3"])
def test_reading_leaves_the_same_keys_and_values_as_a_whole_step(kind, heads):
    engine = dg.Engine(*heads(kind), threads=1)
    [context], states = scheduler_of(engine).draft.contexts, np.ones((1, 64), np.float32)
    context.read(0, [5], 0, states)
    after_reading = context.step([(0, 6, 1)], states)
    context.truncate(0, 0)
    context.step([(0, 5, 0)], states)
    np.testing.assert_array_equal(context.step([(0, 6, 1)], states), after_reading)


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_catches_up_on_a_long_prompt_and_after_a_plain_request(kind, heads):
    prompt = some_tokens(300)
    engine, fresh = (dg.Engine(*heads(kind), threads=1, width=4) for _ in range(2))
    engine.generate(prompt[:150], max_tokens=1)
    engine.generate(prompt[:200], max_tokens=1, width=1)
    assert_same_steps(steps_of(engine, prompt), steps_of(fresh, prompt))


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_costs_a_conversation_none_of_its_cache(kind, heads):
    engine, text = dg.Engine(*heads(kind), threads=1, width=4), some_tokens(90)
    text += engine.generate(text, max_tokens=9).tokens
    assert engine.generate([*text, 70], max_tokens=3).stats.cached_tokens == len(text) - 1


def test_a_fork_copies_the_cells_of_a_head_that_cannot_share_them(heads):
    engine, fresh = (dg.Engine(*heads("inside"), threads=1, width=4, conversations=2) for _ in "ab")
    opening = [*some_tokens(69), EOS]
    with mock.patch("dflash_gguf.formats.target.head.HEAD_COPIES_CELLS", {"qwen35"}):
        dg.Engine(*heads("inside"), threads=1)  # Its trial load copies too.
        engine.generate(opening + some_tokens(8, 1), max_tokens=5)
        with recorded_steps() as forked:
            assert engine.generate(opening + PROMPT, max_tokens=8).stats.cached_tokens == 70
    assert_same_steps(forked, steps_of(fresh, opening + PROMPT))


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_guesses_the_same_after_interrupts(kind, heads):
    engine, rng = dg.Engine(*heads(kind), threads=1, width=4), random.Random(0)
    expected = steps_of(engine)
    for turn in range(15):
        interrupt(rng.uniform(0.0001, 0.01), lambda: engine.generate(some_tokens(70, turn)))  # noqa: B023
        assert_same_steps(steps_of(engine), expected)


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_keeps_to_a_constraint_and_fills_the_context(kind, heads):
    engine, pattern = dg.Engine(*heads(kind), threads=1, context=64), "(ab|cd){3}[a-z]{400}"
    plain = dg.Engine(heads(kind)[0], "none", threads=1, context=64, width=1)
    truth = plain.generate(PROMPT, regex=pattern)
    assert re.match("(ab|cd){3}", truth.text)
    for width in ("auto", 5):
        result = engine.generate(PROMPT, regex=pattern, width=width)
        assert (result.tokens, result.finish_reason) == (truth.tokens, "context")


@pytest.mark.parametrize("cache_type", ["q8_0", "f32"])
@pytest.mark.parametrize("kind", HEADS)
def test_a_head_takes_the_targets_cache_type_and_the_most_slots(kind, cache_type, heads):
    options = {"threads": 2, "width": 2, "context": 64}
    usual, other = (
        steps_of(dg.Engine(*heads(kind), **options, **more))[0].logits
        for more in ({}, {"cache_type": cache_type, "conversations": 64})
    )
    assert np.corrcoef(usual, other)[0, 1] > 0.98


def test_a_head_whose_output_is_not_finite_is_dropped(heads, tmp_path):
    target, _ = heads("inside")
    broken = Gguf.read(target).tensor("blk.4.nextn.hnorm.weight", np.full(64, np.nan, np.float32))
    engine = dg.Engine(broken.write(tmp_path / "t.gguf"), threads=1, width=4)
    with pytest.warns(dg.DFlashWarning, match="not finite"):
        tokens = engine.generate(PROMPT, max_tokens=9).tokens
    assert tokens == dg.Engine(target, "none", threads=1).generate(PROMPT, max_tokens=9).tokens


def test_a_head_that_fails_in_every_round_is_dropped_after_one(heads):
    engine = dg.Engine(*heads("inside"), threads=1, width=4)
    truth = engine.generate(PROMPT, max_tokens=9).tokens
    with (
        mock.patch.object(HeadProposer, "step", side_effect=NativeError("no")) as step,
        pytest.warns(dg.DFlashWarning, match="its draft failed"),
    ):
        assert engine.generate(PROMPT, max_tokens=9).tokens == truth
    assert step.call_count == 1


def test_the_gate_closes_on_a_useless_head(heads):
    engine = dg.Engine(*heads("inside"), threads=1)
    with mock.patch.object(
        HeadProposer, "step", autospec=True, side_effect=HeadProposer.step
    ) as step:
        engine.generate(PROMPT, max_tokens=400, temperature=1, seed=1, ignore_eos=True)
    assert 0 < step.call_count < 100
