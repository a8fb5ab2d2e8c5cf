"""A real target and a trained draft do what the authors' `dflash` package does."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dflash_gguf as dg
from support import authors
from support.native import needs_our_kernels

PROMPTS = Path(__file__).with_name("prompts.txt").read_text().splitlines()
WIDTH = 4
EXACT = {"cache_type": "f32", "threads": 1}


@pytest.fixture(scope="module")
def parts(demo_pair):
    target, draft = demo_pair
    drafter = dg.Drafter(draft, target, **EXACT)
    return (
        dg.Engine(target, draft, width=WIDTH, **EXACT),
        dg.Target(target, capture=drafter.target_layer_ids, **EXACT),
        drafter,
    )


@pytest.mark.parametrize("prompt", PROMPTS, ids=range(len(PROMPTS)))
def test_tokens_rounds_and_logits_are_the_authors(prompt, parts):
    engine, target, drafter = parts
    # The authors' code is slow on a CPU, so only one answer is long.
    length = 96 if prompt == PROMPTS[0] else 24
    with ThreadPoolExecutor() as pool:
        ours = pool.submit(engine.generate, prompt, max_tokens=length)
        expected, result = authors.generate(prompt, length, WIDTH), ours.result()
    assert result.stats.prompt_tokens == len(expected.prompt_tokens)
    assert result.tokens == expected.tokens
    assert result.stats.round_lengths == expected.round_lengths

    target.rewind(0)
    drafter.rewind(0)
    features, logits = target.feed(expected.prompt_tokens)
    drafter.append(features, range(len(features)))
    block = drafter.logits(int(logits.argmax()))
    np.testing.assert_allclose(block, expected.first_block_logits, rtol=0, atol=1e-2)


@needs_our_kernels
def test_auto_gives_the_plain_text_on_quantised_files(quantised_demo_pair):
    target, draft = quantised_demo_pair
    plain, engine = dg.Engine(target, threads=1), dg.Engine(target, draft, threads=1)
    rounds = []
    for prompt, options in zip(
        PROMPTS[1:4], [{}, {}, {"temperature": 0.7, "seed": 1}], strict=True
    ):
        result = engine.generate(prompt, max_tokens=40, **options)
        assert result.tokens == plain.generate(prompt, max_tokens=40, **options).tokens
        rounds += result.stats.round_lengths
    assert max(rounds) > 1
