"""Sequences that share passes get what they would get alone."""

import itertools
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.core.scheduler import Scheduler
from dflash_gguf.runtime.proposers.small_model.dense import DenseModel
from dflash_gguf.runtime.target.model import LanguageModel
from support.checkpoints import refused
from support.engines import scheduler_of
from support.gguf_edit import Gguf
from support.heads import HEADS, recorded_steps, write_head_pair
from support.interrupts import interrupt
from support.logits import recorded_logits
from support.native import needs_our_kernels
from support.scripts import Chains, some_tokens
from support.targets import ARCHITECTURES, Q8_0, target_io
from support.tokenizer import EOS, FIRST_MERGE

KINDS = ("llama", "qwen3moe", "gemma4", "gpt-oss", "qwen35", "qwen3next")
# With an f32 cache, ggml's sums differ too little between widths to tip these texts.
GGML = {"kernels": "ggml", "cache_type": "f32"}
SCRIPTS = (
    "日本語の文章。",
    "한국어",
    "👩\u200d💻😀",
    "def f(x):\n    return [x]\n",
    " naïve",
    "\t<|im_end|>",
)


def read_in_turns(streams):
    """Each stream's result."""
    rounds = list(itertools.zip_longest(*streams))
    return [[chunk for chunk in chunks if chunk][-1].result for chunks in zip(*rounds, strict=True)]


@pytest.fixture
def passes():
    """For each pass of any model, its segments' numbers of rows."""
    seen = []

    def watch(kind, run):
        def spy(model, segments, *head):
            seen.append([len(segment.tokens) for segment in segments])
            return run(model, segments, *head)

        return mock.patch.object(kind, "run", spy)

    with watch(LanguageModel, LanguageModel.run), watch(DenseModel, DenseModel.run):
        yield seen


@pytest.mark.parametrize(
    ("proposer", "options"),
    [
        *(
            pytest.param(p, {}, marks=needs_our_kernels)
            for p in ("lookup", "dflash", "itself", "script", "other vocabulary")
        ),
        ("itself", GGML),
    ],
    ids=str,
)
@pytest.mark.parametrize("architecture", KINDS)
def test_random_traffic_leaves_every_text_as_it_is_alone(architecture, proposer, options, pair):
    rng = random.Random(f"{architecture} {proposer}")
    target, dflash = pair(architecture)
    draft = {"lookup": None, "itself": target}.get(proposer, dflash)
    if retold := proposer == "other vocabulary":
        draft = pair(architecture, vocab=rng.choice([FIRST_MERGE + 1, 1024]))[0]
    check_random_traffic(rng, target, draft, options, retold, scripted=proposer == "script")


@pytest.mark.parametrize(
    ("scripted", "options"),
    [
        pytest.param(False, {}, marks=needs_our_kernels),
        pytest.param(True, {"conversations": 5}, marks=needs_our_kernels),
        (True, GGML),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "architecture"), [*((kind, None) for kind in HEADS), ("eagle3", "qwen35")]
)
def test_random_traffic_leaves_every_text_and_a_heads_logits_as_they_are_alone(
    kind, architecture, scripted, options, tmp_path
):
    rng = random.Random(f"{kind} {architecture} {scripted}")
    files = write_head_pair(tmp_path, kind, architecture)
    with recorded_steps() as steps, mock.patch.object(Scheduler, "_start_over") as recovered:
        check_random_traffic(rng, *files, options, False, scripted)
    assert not recovered.called
    fresh = dg.Engine(*files, threads=1, context=256, width=2, **options)
    for step in rng.sample([step for step in steps if not step.path], 30):
        # A prompt whose first token of answer is the step's anchor.
        request = {"logit_bias": {step.text[-1]: 100}, "max_tokens": 3, "cache_prompt": False}
        with recorded_steps() as again:
            fresh.generate(list(step.text[:-1]), **request)
        assert again[0].text == step.text
        # The assistant sums over the target's cells in their order.
        inexact = "kernels" in options or kind == "assistant"
        np.testing.assert_allclose(step.logits, again[0].logits, 0, 0.01 * inexact)


def check_random_traffic(rng, target, draft, options, retold, scripted):
    options = options | {"threads": 1, "context": 256}
    alone = dg.Engine(target, "none", width=1, **options | {"conversations": 1})
    engine = dg.Engine(target, draft, parallel=3, **options)
    texts, open_streams, checked = [some_tokens(6) * 8, some_tokens(70, seed=1)], [], 0

    def start():
        earlier = rng.choice(texts)
        prompt = earlier[: rng.randint(1, min(len(earlier), 200))]
        prompt += some_tokens(rng.randrange(5), rng.randrange(99))
        sampled = {"temperature": 1.0, "seed": rng.randrange(99), "repeat_penalty": 1.1}
        request = {"max_tokens": rng.randint(1, 40), **rng.choice([{}, sampled])}
        if retold and rng.random() < 0.7:
            # Cut anywhere, so that tokens and rounds end inside characters.
            said = "".join(rng.choices(SCRIPTS, k=rng.randint(1, 4)))
            prompt = rng.choice([said, [*said.encode()[: rng.randint(1, 99)]], prompt])
            request["regex"] = f"({'|'.join(map(re.escape, SCRIPTS))})+"
        truth, cancel = alone.generate(prompt, **request).tokens, threading.Event()
        texts.append((alone.tokenize(prompt) if isinstance(prompt, str) else prompt) + truth)
        if scripted:
            Chains(prompt + truth).install(engine)
        width = rng.choice(["auto", "auto", 1, 3, 7])
        open_streams.append(
            (engine.stream(prompt, **request, width=width, cancel=cancel), cancel, truth)
        )

    while checked < 25:
        if len(open_streams) < 2 or (len(open_streams) < 5 and rng.random() < 0.2):
            start()
        stream, cancel, truth = entry = rng.choice(open_streams)
        if (luck := rng.random()) < 0.01:
            stream.close()
            open_streams.remove(entry)
        elif luck < 0.02:
            cancel.set()
        elif result := next(stream).result:
            assert result.tokens == (truth[: len(result.tokens)] if cancel.is_set() else truth)
            open_streams.remove(entry)
            checked += 1


@needs_our_kernels
@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_are_the_same_bits_alone_and_among_others(architecture, cache_type, pair, passes):
    target, draft = pair(architecture, type=Q8_0)
    options = {"threads": 2, "cache_type": cache_type, "context": 512}
    prompts = [some_tokens(length, seed=length) for length in (5, 300, 41, 90, 17)]
    with recorded_logits() as alone:
        plain = dg.Engine(target, width=1, **options)
        truths = [plain.generate(prompt, max_tokens=30).tokens for prompt in prompts]
    engine = dg.Engine(target, draft, parallel=3, **options)
    assert scheduler_of(engine).target.context.exact
    for prompt, truth in zip(prompts, truths, strict=True):
        Chains(prompt + truth).install(engine)
    with recorded_logits() as together:
        read_in_turns([engine.stream(prompt, max_tokens=30) for prompt in prompts])
    assert max(map(len, passes)) == 3
    np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_threads_share_passes(architecture, open_engine, passes):
    engine, prompts = open_engine(architecture, parallel=4), [some_tokens(9, s) for s in range(8)]
    expected = [engine.generate(prompt, max_tokens=150).tokens for prompt in prompts]
    passes.clear()
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda prompt: engine.generate(prompt, max_tokens=150), prompts)
        assert [result.tokens for result in results] == expected
    assert max(map(len, passes)) == 4


def test_a_small_model_drafts_for_all_sequences_in_one_pass(pair, passes):
    target, _ = pair()
    engine = dg.Engine(target, target, threads=1, parallel=2, width=3)
    read_in_turns([engine.stream(some_tokens(3, seed), max_tokens=20) for seed in range(2)])
    assert [[2, 2], [1, 1], [3, 3]] in [passes[i : i + 3] for i in range(len(passes))]


@pytest.mark.parametrize("architecture", KINDS)
def test_conversations_keep_their_slots_when_others_come_between(architecture, open_engine):
    engine, opening = open_engine(architecture, parallel=3), some_tokens(20)
    texts = [opening + some_tokens(20, seed) for seed in (1, 2, 3)]
    for turn in range(3):
        for text in texts:
            result = engine.generate(text, max_tokens=10)
            assert result.stats.cached_tokens >= len(text) - 6 or not turn
            text += result.tokens + some_tokens(5, turn)


def test_a_prompt_takes_the_slot_with_the_longest_shared_prefix(open_engine):
    engine, document = open_engine(parallel=3), some_tokens(200)
    for prompt in (document[:70] + some_tokens(100, 1), document, some_tokens(9, 2)):
        engine.generate(prompt, max_tokens=3)
    assert engine.generate([*document[:180], 300], max_tokens=1).stats.cached_tokens == 128


@pytest.mark.parametrize("parallel", [1, 2])
@pytest.mark.parametrize("architecture", ["gemma4", "gpt-oss"])
def test_a_sliding_window_is_whole_again_after_a_deep_rewind(architecture, parallel, open_engine):
    engine, prompt = open_engine(architecture, parallel=parallel), some_tokens(40)
    truth = open_engine(architecture, None).generate(prompt, max_tokens=60).tokens
    # The other's rejected guesses leave holes before this one's cells.
    other = engine.stream(some_tokens(9, 1), max_tokens=12, width=8)
    read_in_turns([other, engine.stream(prompt, max_tokens=60, width=8)])
    again = engine.generate(prompt, max_tokens=60)
    assert (again.tokens, again.stats.cached_tokens) == (truth, 39)


def test_a_stream_that_nobody_reads_holds_up_no_one(engine, passes):
    abandoned = engine.stream(some_tokens(9), width=1)
    next(abandoned)
    engine.generate(some_tokens(9, 1), max_tokens=1)
    assert len(passes) < 8


def test_two_streams_in_one_slot_do_not_read_their_prompts_over_and_over(engine, passes):
    read_in_turns([engine.stream(some_tokens(200, s), max_tokens=50, width=1) for s in range(2)])
    assert sum(map(sum, passes)) < 2 * (2 * 200 + 60)


def test_all_slots_can_be_full_at_once(open_engine):
    for architecture in ("llama", "gemma4", "qwen35"):
        engine = open_engine(architecture, parallel=4, context=64)
        results = read_in_turns([engine.stream(some_tokens(4, s) * 9) for s in range(4)])
        assert {(len(r.tokens), r.finish_reason) for r in results} == {(28, "context")}


@pytest.mark.parametrize("options", [{}, GGML], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
@pytest.mark.parametrize("fault", ["not finite", "dead grammar"])
def test_a_failure_ends_only_its_own_sequence(fault, architecture, options, pair, tmp_path):
    target, draft = pair(architecture)
    embedding, _ = target_io(target)
    embedding[7] = np.nan
    path = Gguf.read(target).tensor("token_embd.weight", embedding).write(tmp_path / "t.gguf")
    engine = dg.Engine(path, draft, threads=1, parallel=3, width=1, **options)
    prompts, sampled = [some_tokens(9, s) for s in range(2)], {"temperature": 1, "seed": 3}
    expected = [engine.generate(prompt, max_tokens=30, **sampled).tokens for prompt in prompts]
    streams = [engine.stream(prompt, max_tokens=30, **sampled) for prompt in prompts]
    for stream in streams:
        next(stream)
    if fault == "not finite":
        with refused("not finite"):
            engine.generate([7, *some_tokens(600)])
    else:
        with refused("^grammar: no token"):
            engine.generate([300], grammar='root ::= "ab" "\\x00"')
    assert [result.tokens for result in read_in_turns(streams)] == expected


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_an_interrupt_of_one_caller_leaves_a_sampled_text_unchanged(architecture, open_engine):
    engine, rng = open_engine(architecture, parallel=2), random.Random(0)
    prompt, request = some_tokens(9), {"max_tokens": 120, "temperature": 1, "seed": 1}
    truth = engine.generate(prompt, **request).tokens
    stream, tokens = engine.stream(prompt, **request), []
    for chunk in stream:
        tokens.append(chunk.token)
        interrupt(rng.uniform(0.0001, 0.004), lambda: engine.generate(some_tokens(5, 1)))
    assert tokens[:-1] == truth


def test_a_cancel_event_that_is_cleared_again_still_ends_the_stream(open_engine):
    engine, cancel = open_engine(parallel=2), threading.Event()
    stream = engine.stream(some_tokens(9), cancel=cancel)
    next(stream)
    cancel.set()
    engine.generate([300], max_tokens=2)
    cancel.clear()
    assert list(stream)[-1].result.finish_reason == "cancelled"


def test_a_target_that_cannot_be_batched_runs_one_text_at_a_time(open_engine):
    alone = mock.patch("dflash_gguf.formats.target.file.ONE_SEQUENCE", {"llama"})
    with alone, pytest.warns(dg.DFlashWarning, match="cannot batch"):
        engine = open_engine(parallel=4)
    assert len(scheduler_of(engine).target.slots) == 1


def test_the_widest_hybrid_round_loads_beside_a_draft_of_the_last_layer(open_engine):
    engine = open_engine("qwen35", "last_layer", width=64)
    assert len(engine.generate(some_tokens(9), max_tokens=5).tokens) == 5


@pytest.mark.parametrize(
    ("architecture", "widths"), [("llama", ["auto", 8]), ("qwen35", ["auto"] * 3)]
)
def test_a_new_engine_guesses_whoever_shares_its_passes(architecture, widths, open_engine):
    engine = open_engine(architecture, None, parallel=len(widths))
    planner, guessed = scheduler_of(engine).planner, []
    planner.costs.record = lambda *_: None  # so that rows stay cheap, however this machine runs
    observe = planner.observe

    def spy(plan, batch, outcome):
        if len(plan.decoding) == len(widths):
            guessed.extend(len(chain.guesses) for chain in plan.chains.values())
        observe(plan, batch, outcome)

    planner.observe = spy
    options = {"max_tokens": 40, "grammar": 'root ::= "ab"{99}'}
    read_in_turns([engine.stream(some_tokens(9), width=width, **options) for width in widths])
    assert any(guessed)


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "qwen35"])
def test_a_long_conversation_outlasts_many_short_ones(architecture, open_engine):
    engine, text = open_engine(architecture, parallel=2, conversations=4), some_tokens(300)
    text += engine.generate(text, max_tokens=5).tokens
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda i: engine.generate(some_tokens(20, i), max_tokens=5), range(1, 13)))
    second = engine.generate([*text, 70], max_tokens=9)
    assert second.stats.cached_tokens >= len(text) - 1
    assert second.tokens == open_engine(architecture).generate([*text, 70], max_tokens=9).tokens


@needs_our_kernels
@pytest.mark.parametrize("draft", ["dflash", "small"])
@pytest.mark.parametrize("architecture", ["llama", "gemma4", "qwen35"])
def test_a_shared_opening_is_forked_and_costs_no_cache(architecture, draft, pair):
    target, dflash = pair(architecture)
    files = target, dflash if draft == "dflash" else target
    engine, opening = (
        dg.Engine(*files, threads=1, width=4, conversations=3),
        [*some_tokens(89), EOS],
    )
    first = [*opening, *some_tokens(27, 1), EOS, 70, 71]
    later = [*first, *engine.generate(first, max_tokens=9).tokens, 70]
    # A hybrid can fork only at its checkpoint.
    hybrid = architecture == "qwen35"
    for prompt, cached in (
        (opening + some_tokens(9, 2), 0 if hybrid else 90),
        (first[:-2] + some_tokens(9, 3), 112 if hybrid else 118),
        (later, len(later) - 2),
    ):
        outcomes = []
        for runs in (engine, dg.Engine(*files, threads=1, width=4)):
            with recorded_logits() as seen:
                stats = runs.generate(prompt, max_tokens=9).stats
            outcomes.append((stats.cached_tokens, stats.round_lengths, np.array(seen).tobytes()))
        assert outcomes[0][0] >= cached
        assert outcomes[0][1:] == outcomes[1][1:]


def test_a_fork_gives_the_draft_the_same_ring(open_engine):
    prompt, guesses = [*some_tokens(79), EOS, *some_tokens(20, 2)], []
    truth = open_engine(case=None).generate(prompt, max_tokens=20).tokens
    for engine in (open_engine(conversations=2), open_engine()):
        if not guesses:
            engine.generate(prompt[:80] + some_tokens(30, 1), max_tokens=9, width=4)
        plan = Chains(prompt + truth).install(engine)
        assert engine.generate(prompt, max_tokens=20).stats.cached_tokens == (0 if guesses else 80)
        guesses.append([token for token, _ in plan.guesses])
    assert guesses[0] == guesses[1]


@pytest.mark.parametrize("draft", ["dflash", "small"])
@pytest.mark.parametrize("architecture", ["llama", "gemma4", "qwen35"])
def test_idle_conversations_give_up_their_cells(architecture, draft, pair):
    target, dflash = pair(architecture)
    options = {"threads": 1, "context": 256, "width": 4}
    alone = dg.Engine(target, **options)
    engine = dg.Engine(
        target, dflash if draft == "dflash" else target, parallel=2, conversations=6, **options
    )
    prompts = [some_tokens(60 + 37 * (seed % 6), seed % 5) for seed in range(14)]
    with ThreadPoolExecutor(2) as pool, mock.patch.object(Scheduler, "_start_over") as recovered:
        texts = list(pool.map(lambda p: engine.generate(p, max_tokens=30).tokens, prompts))
    assert texts == [alone.generate(prompt, max_tokens=30).tokens for prompt in prompts]
    assert not recovered.called
