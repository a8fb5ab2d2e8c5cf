"""`async for`, and what a generation says beside its text."""

import asyncio
import math

import numpy as np
import pytest

import dflash_gguf as dg
from support.checkpoints import refused
from support.engines import scheduler_of
from support.logits import recorded_logits
from support.scripts import Chains, some_tokens

PROMPT = some_tokens(12)


def test_tasks_share_an_engine(open_engine):
    engine, prompts = open_engine(parallel=3), [some_tokens(9, seed) for seed in range(5)]

    async def answer(prompt):
        return [chunk async for chunk in engine.stream(prompt, max_tokens=30)][-1].result.tokens

    async def all_at_once():
        return await asyncio.gather(*map(answer, prompts))

    assert asyncio.run(all_at_once()) == [engine.generate(p, max_tokens=30).tokens for p in prompts]


def test_a_cancelled_task_ends_its_generation(engine):
    async def cancel_midway():
        begun = asyncio.Event()

        async def read():
            async for _ in engine.stream(PROMPT):
                begun.set()

        task = asyncio.create_task(read())
        await begun.wait()
        (sequence,) = scheduler_of(engine).sequences
        task.cancel()
        while not sequence.aborted:
            await asyncio.sleep(0.01)
        return sequence

    assert asyncio.run(asyncio.wait_for(cancel_midway(), 60)).room > 0


def test_logprobs_are_those_of_the_targets_own_logits(engine):
    options = {"temperature": 1, "seed": 1, "max_tokens": 20, "logit_bias": {65: 5}, "top_k": 9}
    Chains(PROMPT + engine.generate(PROMPT, **options).tokens).install(engine)
    with recorded_logits() as seen:
        result = engine.generate(PROMPT, logprobs=20, **options)
    assert [logprob.token for logprob in result.logprobs] == result.tokens
    for logprob, row in zip(result.logprobs, seen[0], strict=True):
        expected = row - np.logaddexp.reduce(row)
        assert logprob.logprob == pytest.approx(expected[logprob.token], abs=1e-4)
        assert [other.token for other in logprob.top] == np.argsort(-row)[:20].tolist()
    stats = result.stats
    assert stats.accepted_guesses >= len(result.tokens) - len(stats.round_lengths) - 1 > 0
    assert stats.rejected_guesses > 0


@pytest.mark.parametrize("temperature", [0, 1])
def test_logit_bias_favours_and_bans(temperature, engine):
    options = {"temperature": temperature, "seed": 1, "max_tokens": 9}
    first = engine.generate(PROMPT, **options).tokens[0]
    assert first not in engine.generate(PROMPT, logit_bias={first: -math.inf}, **options).tokens
    assert engine.generate(PROMPT, logit_bias={65: 100}, **options).text == "A" * 9
    with refused("^logit_bias: it leaves no token"):
        engine.generate(PROMPT, regex="[AB]", logit_bias=dict.fromkeys(b"AB", -math.inf))


@pytest.mark.parametrize("bias", [{512: 1}, {"1": 1}, {1: math.nan}, [(1, 1)]], ids=str)
def test_a_bad_bias_is_named(bias, engine):
    with refused("^logit_bias: "):
        engine.stream(PROMPT, logit_bias=bias)


def test_tokenize_gives_what_a_prompt_would_be(engine, pair):
    messages = [{"role": "user", "content": "Hello"}]
    tokens = engine.tokenize(messages)
    assert engine.generate(tokens, max_tokens=9).text == engine.generate("Hello", max_tokens=9).text
    assert engine.tokenize("Hi " * 3000) == dg.Target(pair()[0], threads=1).tokenize("Hi " * 3000)
