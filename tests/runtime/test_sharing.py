"""What callers share, and what they may not: caches, slots and the rows of a pass."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.core.scheduler import Scheduler
from dflash_gguf.runtime.core.slots import BLOCK
from dflash_gguf.runtime.options import Request
from dflash_gguf.runtime.target.model import LanguageModel
from dflash_gguf.runtime.text.job import prepare
from support.deepseek4 import write_deepseek4
from support.engines import core_of, scheduler_of
from support.gguf_edit import Gguf
from support.heads import write_head_pair
from support.logits import recorded_logits
from support.scripts import some_tokens
from support.tokenizer import EOS, IM_START

OTHER = 7  # in no text that `some_tokens` makes


def cached(engine, prompt, **options):
    return engine.generate(prompt, max_tokens=1, **options).stats.cached_tokens


def queue(engine, prompt, count=1, group=None, **options):
    """The sequences of one request, as the server submits them."""
    job = prepare(scheduler_of(engine).target, Request(prompt, width=1, **options))
    job = replace(job, group=group)
    return [core_of(engine).submit(job) for _ in range(count)]


def steps_until(engine, done):
    for count in range(1, 200):
        core_of(engine).step()
        if done():
            return count
    raise AssertionError("it never happened")


@pytest.mark.parametrize("conversations", [1, 3])
def test_a_guess_learns_only_whole_messages_and_blocks(conversations, open_engine):
    engine = open_engine(case=None, conversations=conversations)
    prompt = [*some_tokens(20), EOS, *some_tokens(59, 1)]
    text, seen = prompt + engine.generate(prompt, max_tokens=12, width=1).tokens, []
    for right in range(len(text)):
        engine.generate(prompt, max_tokens=12, width=1, cache_salt=str(right))
        seen.append(cached(engine, [*text[:right], OTHER], cache_salt=str(right)))
    # The first message, a block, the prompt, and the whole answer less its last token.
    ends = [0, 21, BLOCK, 80, 91]
    assert seen == [max(end for end in ends if end <= right) for right in range(len(text))]


def test_a_guess_that_simply_stops_learns_no_more(open_engine):
    engine, secret = open_engine(case=None, conversations=4), some_tokens(40)
    engine.generate(secret, max_tokens=9)
    assert [cached(engine, secret[:length]) for length in (12, 11, 10)] == [0, 0, 0]


def test_an_answer_in_progress_cannot_be_guessed_at(open_engine):
    engine, prompt = open_engine(case=None, parallel=2), some_tokens(20)
    (running,) = queue(engine, prompt)
    steps_until(engine, lambda: len(running.tokens) == 25)
    assert cached(engine, running.tokens.copy()) == 20


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_salts_share_nothing(architecture, open_engine):
    engine, prompt = open_engine(architecture, conversations=4), some_tokens(200)
    reused = [cached(engine, prompt, cache_salt=salt) for salt in ("a", "b", None, "a", "")]
    assert reused[:3] == [0, 0, 0]
    assert min(reused[3:]) >= 192


def test_a_prompt_waits_for_its_twin_only_under_the_same_salt(open_engine):
    engine, prompt = open_engine(case=None, parallel=3), some_tokens(600)
    _, twin, stranger = (queue(engine, prompt, cache_salt=salt)[0] for salt in "aab")
    core_of(engine).step()
    assert (twin.slot, bool(stranger.slot)) == (None, True)
    steps_until(engine, lambda: twin.slot)
    assert (twin.cached_tokens, stranger.cached_tokens) == (599, 0)


def test_a_hybrid_keeps_its_cache_when_the_next_turn_rewrites_the_prompts_end(open_engine):
    engine = open_engine("qwen35")
    opening = [*some_tokens(100), EOS, IM_START, *b"assistant\n"]
    engine.generate([*opening, *b"<t>"], max_tokens=3)
    assert cached(engine, opening + some_tokens(30, 1)) == 102


def test_a_hybrid_keeps_whole_blocks_of_a_raw_prompt_whose_end_changes(open_engine):
    engine, prompt = open_engine("qwen35"), some_tokens(300)
    assert [cached(engine, text) for text in (prompt, [*prompt[:-1], OTHER])] == [0, 256]


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_prompt_that_was_cut_short_goes_on_where_it_was(architecture, open_engine):
    engine, prompt = open_engine(architecture, None), [*some_tokens(9), EOS, *some_tokens(600, 1)]
    cached(engine, prompt[:11])
    (sequence,) = queue(engine, prompt)
    core_of(engine).step()
    read, sequence.aborted = sequence.cached, True
    assert read % BLOCK
    assert cached(engine, prompt) == read


@pytest.mark.parametrize("kind", ["eagle3", "inside", "assistant"])
def test_an_opening_that_several_slots_share_counts_once(kind, tmp_path):
    files = write_head_pair(tmp_path, kind)
    engine = dg.Engine(*files, threads=1, context=2048, conversations=4)
    opening = [*some_tokens(1000), EOS]
    prompts = [[*opening, *some_tokens(60, seed), EOS, 70, 71] for seed in range(1, 5)]
    with mock.patch.object(Scheduler, "_start_over") as recovered:
        for prompt in (*prompts[:2], *prompts):
            cached(engine, prompt)
        assert min(cached(engine, prompt) for prompt in prompts) > 1050
        # A text that needs every cell still gets them.
        engine.generate(some_tokens(2000, 9))
    assert not recovered.called


def test_a_long_opening_that_two_texts_share_outlasts_a_shorter_text(open_engine):
    engine, opening = open_engine(case=None, conversations=4), [*some_tokens(1000), EOS]
    for prompt in (opening + some_tokens(9, 1), opening + some_tokens(9, 2), some_tokens(400, 3)):
        cached(engine, prompt)
    cached(engine, some_tokens(800, 4))
    assert cached(engine, opening + some_tokens(9, 5)) == 1001


def test_forks_of_a_cache_that_copies_only_whole_sequences(tmp_path):
    target, prompt = write_deepseek4(tmp_path / "target.gguf"), some_tokens(141)
    with recorded_logits() as alone:
        truth = dg.Engine(target, threads=1, width=1).generate(prompt, max_tokens=6).tokens
    engine = dg.Engine(target, threads=1, parallel=3, context=256)
    with recorded_logits() as together:
        twins = queue(engine, prompt, 3, max_tokens=6)
        steps_until(engine, lambda: all(twin.finished for twin in twins))
    assert [twin.cached_tokens for twin in twins] == [0, 128, 128]
    assert [twin.tokens[141:] for twin in twins] == [truth] * 3
    np.testing.assert_allclose(together, alone * 3, atol=0.02)


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_short_prompt_is_read_before_a_long_one_goes_on(architecture, choices, open_engine):
    engine = open_engine(architecture, None, parallel=4)
    queue(engine, some_tokens(1500), choices, "long")
    core_of(engine).step()
    (short,) = queue(engine, some_tokens(10, 1))
    # A hybrid stops once on the way, to save its state.
    assert steps_until(engine, lambda: len(short.tokens) > 10) == 1 + (architecture == "qwen35")


def test_shorter_prompts_cannot_keep_a_long_one_waiting(open_engine):
    engine = open_engine(case=None, parallel=4)
    (long,) = queue(engine, some_tokens(1024), max_tokens=1)
    for seed in range(1, 9):
        queue(engine, some_tokens(256, seed), max_tokens=1)
        core_of(engine).step()
    assert long.finished


def test_one_request_leaves_a_slot_and_the_request_with_fewest_gets_the_next(open_engine):
    engine = open_engine(case=None, parallel=4)

    def seated(*requests):
        for _ in range(3):
            core_of(engine).step()
        return [sum(bool(sequence.slot) for sequence in request) for request in requests]

    first = queue(engine, some_tokens(9), 16, "first")
    assert seated(first) == [3]
    second, third = queue(engine, some_tokens(9, 1), 16, "second"), queue(engine, [300])
    assert seated(first, second, third) == [3, 1, 0]
    first[0].aborted = True
    assert seated(first, second, third) == [2, 1, 1]


@pytest.mark.parametrize(("context", "factors"), [(200, "short"), (256, "short"), (257, "long")])
def test_longrope_goes_by_the_context_of_one_text(context, factors, pair, tmp_path):
    def tokens(short, long, **options):
        file = Gguf.read(pair()[0]).key(".rope.scaling.type", "longrope")
        file.key(".rope.scaling.original_context_length", 256)
        file.tensor("rope_factors_short.weight", sets[short])
        file.tensor("rope_factors_long.weight", sets[long])
        with dg.Engine(file.write(tmp_path / "t.gguf"), context=context, **options) as engine:
            return engine.generate(some_tokens(30), max_tokens=20).tokens

    sets = {"short": np.ones(16, np.float32), "long": np.geomspace(1, 64, 16, dtype=np.float32)}
    expected = {name: tokens(name, name, threads=1) for name in sets}
    assert expected["short"] != expected["long"]
    for parallel in (1, 4):
        assert tokens("short", "long", threads=1, parallel=parallel) == expected[factors]


@pytest.mark.parametrize("mistake", [ValueError, IndexError, RuntimeError, TimeoutError])
def test_our_own_mistake_is_not_blamed_on_the_model(mistake, engine):
    truth = engine.generate([300], max_tokens=5).tokens
    broken = mock.patch.object(LanguageModel, "catch_up", side_effect=mistake("ours"))
    with broken, pytest.raises(mistake, match="ours") as caught:
        engine.generate([300], max_tokens=5)
    assert "run_batch" in [entry.name for entry in caught.traceback]
    assert engine.generate([300], max_tokens=5).tokens == truth
