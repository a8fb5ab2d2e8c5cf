"""Heads that llama.cpp's converter wrote, against the layers that they were made from."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dflash_gguf as dg
from support import head_oracles
from support.heads import recorded_steps
from support.scripts import Chains, some_tokens
from support.tokenizer import EOS
from support.toy_head import toy_text, train_toy
from support.upstream_converter import convert_all

KINDS = ("Qwen35", "Glm", "HyV3", "Gemma4", "Eagle3")
EXACT = {"kernels": "ggml", "cache_type": "f32"}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By name: an oracle, its target's GGUF, and its head's if that is a file of its own."""
    oracles = {name: getattr(head_oracles, name)() for name in KINDS} | {"toy": train_toy(100)}
    jobs = {name: oracle.write(tmp_path_factory.mktemp(name)) for name, oracle in oracles.items()}
    convert_all(*itertools.chain(*jobs.values()))
    return {name: (oracles[name], *(job[1] for job in jobs[name])) for name in oracles}


@pytest.mark.parametrize(("options", "tolerance"), [({}, 0.05), (EXACT, 0.01)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_at_each_depth_after_rejections_a_fork_and_a_rewind(
    kind, options, tolerance, converted
):
    oracle, *files = converted[kind]
    plain = dg.Engine(files[0], "none", threads=1, width=1, **options)
    engine = dg.Engine(*files, threads=1, conversations=2, **options)
    # A hybrid can go back only to its checkpoint, eight tokens before the end of its last prompt.
    opening = [*some_tokens(69), EOS]
    first = [*opening, *some_tokens(8, 1)]
    forked = [*opening, *some_tokens(8, 2)]
    for prompt, cached in ((first, 0), (forked, 69), ([*forked, *some_tokens(5, 3)], 69)):
        truth = plain.generate(prompt, max_tokens=12).tokens
        # Rounds accept none, one, two and three guesses in turn.
        Chains(prompt + truth, width=4).install(engine)
        with recorded_steps() as steps:
            result = engine.generate(prompt, max_tokens=12)
        assert (result.tokens, result.stats.round_lengths[:4]) == (truth, [1, 2, 3, 4])
        assert result.stats.cached_tokens >= cached
        assert [len(step.path) for step in steps[:12]] == [0, 1, 2] * 4
        for step in steps:
            expected = oracle.logits(step.text, step.path)
            np.testing.assert_allclose(step.logits, expected, atol=tolerance)


def test_a_trained_head_gets_the_oracles_rounds_alone_and_among_four_callers(converted):
    oracle, target = converted["toy"]
    prompts = [toy_text(seed, 2)[: 30 + 3 * seed] for seed in range(1, 5)]
    engine = dg.Engine(target, threads=1, width=4, parallel=4)
    alone = [engine.generate(prompt, max_tokens=40) for prompt in prompts]
    lengths = [result.stats.round_lengths for result in alone]
    assert set(itertools.chain(*lengths)) == {1, 2, 3, 4}
    for prompt, result, rounds in zip(prompts, alone, lengths, strict=True):
        text, at = prompt + result.tokens, len(prompt) + 1
        for length in rounds[:-1]:
            path = ()
            while len(path) < 3 and oracle.logits(text[:at], path).argmax() == text[at + len(path)]:
                path += (text[at + len(path)],)
            assert length == len(path) + 1
            at += length
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: engine.generate(prompt, max_tokens=40), prompts))
    assert [result.stats.round_lengths for result in together] == lengths


def test_the_probe_counts_the_rounds_of_a_head_that_hits(converted):
    _, target = converted["toy"]
    report = dg.validate_draft(target, probe=True, threads=1)
    assert report.ok
    assert report.probe.tokens_per_round > 1.5
