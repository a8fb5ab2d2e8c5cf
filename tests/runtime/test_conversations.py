"""Turns, streams and threads on one engine, and every way that a text ends."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.target.model import LanguageModel
from support.checkpoints import refused
from support.gguf_edit import Gguf
from support.interrupts import interrupt
from support.scripts import Chains, some_tokens
from support.targets import HIDDEN, target_io

PROMPT = some_tokens(40)
KINDS = ("llama", "gemma4", "qwen35", "qwen3next")


def tokens_of(engine, prompt=PROMPT, count=40, **options):
    return engine.generate(prompt, max_tokens=count, **options).tokens


@pytest.mark.parametrize(
    ("shared", "draft_context"), [(-1, 4096), (-1, 16), (45, 4096), (45, 16), (3, 4096)]
)
@pytest.mark.parametrize("architecture", KINDS)
def test_a_cached_turn_proposes_what_a_cold_one_does(
    architecture, shared, draft_context, open_engine
):
    warm, cold = (open_engine(architecture, draft_context=draft_context) for _ in range(2))
    text = PROMPT + tokens_of(warm, count=150, width=1)
    # The first turn ends inside a block, with a rollback behind it.
    Chains(text).install(warm)
    tokens_of(warm, count=147)
    prompt = text[: 187 if shared < 0 else shared] + some_tokens(9, seed=1)
    scripts = [Chains(prompt).install(engine) for engine in (warm, cold)]
    first, second = (engine.generate(prompt, max_tokens=12) for engine in (warm, cold))

    assert first.tokens == second.tokens
    np.testing.assert_allclose(scripts[0].guesses, scripts[1].guesses, rtol=0, atol=5e-3)
    assert second.stats.cached_tokens == 0
    if shared < 0:
        assert first.stats.cached_tokens >= 186
    elif draft_context == 4096:
        # A recurrent target can only go back to just before the end of the last prompt.
        landmark = 32 if shared > 32 else 0
        whole_prompt = 40 if shared > 40 else 0
        assert first.stats.cached_tokens == (landmark if "qwen" in architecture else whole_prompt)


def test_a_turn_after_one_that_ended_anywhere_in_a_round(open_engine):
    warm, cold = open_engine(), open_engine(case=None)
    text = PROMPT + tokens_of(cold)
    for count in range(2, 30):
        Chains(text).install(warm)
        assert tokens_of(warm, count=count) == text[40:][:count]
        assert tokens_of(warm, text[: 40 + count], 8) == text[40 + count :][:8]


def test_messages_go_through_the_template_with_its_options(engine, pair):
    messages = [{"role": "user", "content": "hello"}]
    text = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    ids = dg.Target(pair()[0], threads=1).tokenize(text)
    expected = tokens_of(engine, text, raw=True)
    assert [tokens_of(engine, p) for p in ("hello", messages, ids, np.array(ids))] == [expected] * 4
    thoughtless = tokens_of(engine, messages, template_options={"enable_thinking": False})
    assert thoughtless == tokens_of(engine, text + "<think>\n\n</think>\n\n", raw=True) != expected


@pytest.mark.parametrize(
    ("architecture", "script"),
    [("llama", None), ("qwen35", None), *((kind, Chains) for kind in KINDS)],
)
def test_interleaved_streams_are_isolated(architecture, script, open_engine):
    engine = open_engine(architecture)
    prompts = [PROMPT, PROMPT, [*PROMPT[:20], 300], some_tokens(300, seed=2)]
    expected = [tokens_of(engine, prompt, width=1) for prompt in prompts]
    streams = []
    for prompt, truth in zip(prompts, expected, strict=True):
        if script:
            script(prompt + truth).install(engine)
        streams.append(engine.stream(prompt, max_tokens=40))
    *_, last = zip(*streams, strict=True)
    assert [chunk.result.tokens for chunk in last] == expected


def test_a_displaced_stream_proposes_what_it_would_alone(open_engine):
    def guesses(disturbed):
        engine = open_engine(draft_context=16)
        script = Chains(PROMPT).install(engine)
        stream = engine.stream(PROMPT, max_tokens=30)
        list(itertools.islice(stream, 3))
        if disturbed:
            tokens_of(engine, some_tokens(150, seed=3), 3, width=1)
        list(stream)
        return script.guesses[-15:]

    np.testing.assert_allclose(guesses(True), guesses(False), rtol=0, atol=5e-3)


def test_a_generation_inside_a_progress_callback(engine):
    prompt, calls = some_tokens(600), []
    expected = tokens_of(engine, prompt)
    tokens_of(engine, [300])

    def progress(done, total):
        calls.append((done, total))
        tokens_of(engine, [301], 3)

    assert tokens_of(engine, prompt, progress=progress) == expected
    assert calls == [(256, 600), (512, 600), (600, 600)]


def test_threads_are_isolated(engine):
    prompts = [some_tokens(5 + seed, seed) for seed in range(16)]
    expected = [tokens_of(engine, prompt) for prompt in prompts]

    def work(index):
        if index % 2:
            return tokens_of(engine, prompts[index])
        return [chunk.token for chunk in engine.stream(prompts[index], max_tokens=40)][:-1]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == expected


def test_chunks_add_up_to_the_result(engine):
    Chains(PROMPT + tokens_of(engine)).install(engine)
    *chunks, last = engine.stream(PROMPT, max_tokens=11)
    result = last.result
    assert [chunk.token for chunk in chunks] == result.tokens
    assert "".join(chunk.text for chunk in [*chunks, last]) == result.text
    assert result.stats.round_lengths == [1, 2, 3, 4]
    assert [int(chunk.from_draft) for chunk in chunks] == [0, 0, 1, 0, 1, 1, 0, 1, 1, 1, 0]
    assert result.finish_reason == "length"


def test_a_stream_never_splits_a_character(engine):
    texts = [chunk.text for chunk in engine.stream(PROMPT, grammar='root ::= "é😀"')]
    assert [text for text in texts if text] == ["é", "😀"]


def test_a_stop_string_cuts_the_text_anywhere_in_a_round(engine):
    whole = engine.generate(PROMPT, max_tokens=40)
    for at in range(0, 60, 3):
        stop = whole.text[at : at + 4]
        Chains(PROMPT + whole.tokens).install(engine)
        result = engine.generate(PROMPT, max_tokens=40, stop=["never said", stop])
        assert (result.text, result.finish_reason) == (whole.text.partition(stop)[0], "stop")
        assert sum(result.stats.round_lengths) + 1 == len(result.tokens)


@pytest.mark.parametrize(("context", "room"), [(2, 1), (42, 2), (256, 24)])
@pytest.mark.parametrize("architecture", KINDS)
def test_filling_the_context_ends_the_text(architecture, context, room, open_engine):
    prompt = some_tokens(context - room)
    truth = tokens_of(open_engine(architecture, None), prompt)
    engine = open_engine(architecture, context=context)
    for width in ("auto", 64, None):
        if width is None:
            Chains(prompt + truth).install(engine)
        result = engine.generate(prompt, width=width)
        assert (result.tokens, result.finish_reason) == (truth[:room], "context")


@pytest.mark.parametrize("after", [0, 1, 7])
def test_cancelling_keeps_the_text_so_far(after, engine):
    truth, cancel = tokens_of(engine), threading.Event()
    stream = engine.stream(PROMPT, cancel=cancel, width=1)
    list(itertools.islice(stream, after))
    cancel.set()
    (last,) = stream
    assert (last.result.tokens, last.result.finish_reason) == (truth[:after], "cancelled")
    assert tokens_of(engine) == truth


def test_cancelling_inside_a_long_prompt_keeps_what_was_read(engine):
    prompt, cancel = some_tokens(900), threading.Event()
    result = engine.generate(prompt, cancel=cancel, progress=lambda *_: cancel.set())
    assert (result.tokens, result.finish_reason) == ([], "cancelled")
    assert engine.generate(prompt, max_tokens=1).stats.cached_tokens == 256


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_an_interrupt_at_any_moment_leaves_the_engine_usable(architecture, open_engine):
    engine, rng = open_engine(architecture), random.Random(0)
    truth = tokens_of(engine, count=12)
    for _ in range(40):
        interrupt(rng.uniform(0.0001, 0.01), lambda: engine.generate(PROMPT))
        assert tokens_of(engine, count=12) == truth


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_stream_survives_an_interrupt_of_the_call_that_displaces_it(architecture, open_engine):
    engine, prompt = open_engine(architecture), some_tokens(300)
    truth = tokens_of(engine, prompt)
    stream = engine.stream(prompt, max_tokens=40)
    list(itertools.islice(stream, 10))
    interrupted = mock.patch.object(LanguageModel, "run", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        tokens_of(engine)
    assert list(stream)[-1].result.tokens == truth


def test_closing_the_engine_ends_its_streams(engine):
    stream = engine.stream(PROMPT)
    next(stream)
    engine.close()
    for use in (lambda: list(stream), lambda: engine.generate(PROMPT)):
        with refused("closed"):
            use()


@pytest.mark.parametrize("width", ["auto", 8])
@pytest.mark.parametrize("case", ["plain", "dflash2", "dspark_rnn_confidence"])
def test_a_draft_that_is_not_finite_is_dropped_with_a_warning(case, width, pair, engine, tmp_path):
    target, draft = pair("llama", case)
    file = Gguf.read(draft).tensor("blk.0.ffn_norm.weight", np.full(HIDDEN, 1e30, np.float32))
    broken = dg.Engine(target, file.write(tmp_path / "\x1b[2J.gguf"), threads=1, width=width)
    for _ in range(2):
        with pytest.warns(dg.DFlashWarning, match="not finite") as caught:
            assert tokens_of(broken) == tokens_of(engine)
        assert len(caught) == 1
        assert str(caught[0].message).isprintable()


@pytest.mark.parametrize("options", [{}, {"kernels": "ggml", "flash_attention": False}], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_target_that_was_not_finite_once_recovers(architecture, options, pair, tmp_path):
    target, draft = pair(architecture)
    embedding, _ = target_io(target)
    embedding[7] = np.nan
    path = Gguf.read(target).tensor("token_embd.weight", embedding).write(tmp_path / "t.gguf")
    engine = dg.Engine(path, draft, threads=1, width=1, **options)
    truth = tokens_of(engine, PROMPT[:5], 5)
    with refused("not finite"):
        engine.generate([*PROMPT, 7], max_tokens=3)
    assert tokens_of(engine, PROMPT[:5], 5) == truth


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_ring_that_has_moved_on_never_has_its_whole_window_read_again(architecture, open_engine):
    def cached(prompt, **options):
        result = engine.generate(prompt, max_tokens=9, **options)
        assert result.tokens == tokens_of(cold, prompt, 9)
        return result.stats.cached_tokens

    engine, cold = open_engine(architecture, draft_context=512), open_engine(architecture, None)
    text, is_hybrid = some_tokens(1500), architecture == "qwen35"
    cached(text[:400])
    cached(text[:1200])
    cached(text)
    # The ring still has enough of the rows before this, and then none.
    assert cached([*text[:1170], 300]) == 1152
    assert cached([*text[:390], 300]) == (384 if is_hybrid else 320)
    text = text[::-1]
    cached(text[:1000], width=1)
    assert cached(text) == (960 if is_hybrid else 896)
