"""Tokens are drawn from the target alone, whatever the draft guesses."""

import re
from collections import Counter

import numpy as np
import pytest

import dflash_gguf as dg
from support.checkpoints import refused
from support.engines import scheduler_of
from support.native import needs_our_kernels
from support.scripts import Chains, some_tokens
from support.targets import VOCAB
from support.tokenizer import EOS

PROMPT = some_tokens(12)
DRAWS = 1000
# The bound on each token's frequency, in standard errors.
BOUND = 5


@pytest.fixture
def logits_after(pair):
    target = dg.Target(pair()[0], threads=1)

    def run(tokens):
        target.rewind(0)
        return target.feed(tokens)[1][0].astype(np.float64)

    return run


def distribution(logits, temperature, top_k=VOCAB, top_p=1.0, min_p=0.0):
    """The filters apply in this order, and the temperature last."""
    order = np.argsort(-logits)[:top_k]
    chances = np.exp(logits[order] - np.logaddexp.reduce(logits[order]))
    kept = order[(np.cumsum(chances) - chances < top_p) & (chances >= min_p * chances[0])]
    result = np.zeros(VOCAB)
    result[kept] = np.exp((logits[kept] - logits.max()) / temperature)
    return result / result.sum()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 4},
        {"temperature": 0.7, "top_p": 0.9, "min_p": 0.05},
    ],
    ids=str,
)
def test_frequencies_are_the_targets(options, engine, logits_after):
    """Of the token from the prompt's pass, the one at the anchor, and the one after a guess."""
    greedy = engine.generate(PROMPT, max_tokens=4).tokens
    script = Chains(PROMPT + greedy)
    script.guess = lambda _: greedy[1:3]
    script.install(engine)
    results = [engine.generate(PROMPT, max_tokens=3, seed=s, **options) for s in range(DRAWS)]
    for depth in range(3):
        reached = [result for result in results if result.tokens[:depth] == greedy[:depth]]
        assert depth < 2 or all(result.stats.round_lengths == [2] for result in reached)
        drawn, text = [result.tokens[depth] for result in reached], PROMPT + greedy[:depth]
        assert len(drawn) > 50
        expected = len(drawn) * distribution(logits_after(text), **options)
        counts = np.bincount(drawn, minlength=VOCAB)
        assert not counts[expected == 0].any()
        # One more, because a rare token's count is far from normal.
        assert (abs(counts - expected) <= BOUND * np.sqrt(expected) + 1).all()


@needs_our_kernels
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "min_p": 0.01},
        {"temperature": 1.0, "repeat_penalty": 1.3, "frequency_penalty": 0.5},
        {"presence_penalty": 3.0, "penalty_window": 10},
        {"temperature": 1.0, "grammar": "root ::= [a-m ]{200}"},
    ],
    ids=str,
)
def test_a_seed_gives_the_same_text_with_any_draft(options, open_engine):
    options |= {"seed": 7, "max_tokens": 60}
    truth, engine = open_engine(case=None).generate(PROMPT, **options).tokens, open_engine()
    for width in ("auto", 8):
        assert engine.generate(PROMPT, width=width, **options).tokens == truth
    Chains(PROMPT + truth).install(engine)
    result = engine.generate(PROMPT, **options)
    assert result.tokens == truth
    assert result.stats.tokens_per_round > 3


def test_the_planner_is_told_the_noise_of_each_draw(engine, logits_after):
    stream = engine.stream(PROMPT, temperature=1.5, seed=3, max_tokens=30)
    text = [*PROMPT, next(stream).token]
    (sequence,) = scheduler_of(engine).sequences
    noise = [sequence.noise(depth, list(range(VOCAB))) for depth in range(29)]
    for added, chunk in zip(noise, stream, strict=False):
        noisy = logits_after(text) + added
        assert noisy[chunk.token] > noisy.max() - 0.02
        text.append(chunk.token)


@pytest.mark.parametrize("seeds", [(0, 1), (None, None)])
def test_other_seeds_give_other_texts(seeds, engine):
    first, second = (engine.generate(PROMPT, max_tokens=30, temperature=1, seed=s) for s in seeds)
    assert first.tokens != second.tokens


def test_penalties_count_the_windows_tokens(engine, logits_after):
    options = {"repeat_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.4}
    text = PROMPT + engine.generate(PROMPT, max_tokens=60, penalty_window=40, **options).tokens
    assert text != PROMPT + engine.generate(PROMPT, max_tokens=60).tokens
    for at in range(len(PROMPT), len(text)):
        logits = logits_after(text[:at])
        for token, count in Counter(text[:at][-40:]).items():
            logits[token] *= 1 / 1.5 if logits[token] > 0 else 1.5
            logits[token] -= 0.7 * count + 0.4
        assert logits[text[at]] > logits.max() - 0.02


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-6}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"top_k": 2**30, "top_p": 0}],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(options, engine):
    drawn = engine.generate(PROMPT, max_tokens=20, seed=0, **{"temperature": 1} | options)
    assert drawn.tokens == engine.generate(PROMPT, max_tokens=20).tokens


@pytest.mark.parametrize("temperature", [0, 1, 1e6])
def test_a_grammar_shapes_the_text_and_ends_it(temperature, engine):
    grammar = 'root ::= "{" ("yes" | "no") ", " [0-9]{3} "é€😀}"'
    result = engine.generate(PROMPT, grammar=grammar, temperature=temperature, seed=1)
    assert re.fullmatch(r"\{(yes|no), \d{3}é€😀\}", result.text)
    assert result.finish_reason == "stop"


def test_a_grammar_may_name_a_token(engine):
    result = engine.generate(PROMPT, grammar='root ::= <think> "a"')
    assert result.text == "<think>a"
    assert result.tokens[-1] in (EOS, 256)


def test_a_hopelessly_ambiguous_grammar_ends_in_an_error(engine):
    grammar = 'root ::= e\ne ::= t "+" e | t "-" e | t\nt ::= "(" e ")" | "(" e ")" "*" t'
    with refused("^grammar: .*ambiguous"):
        engine.generate(PROMPT, grammar=grammar)


BAD_GRAMMARS = {
    "syntax": 'root ::= "a',
    "no root": 'start ::= "a"',
    "undefined rule": "root ::= other",
    "left recursion": 'root ::= root "a" | "b"',
    "left recursion behind an empty rule": 'root ::= e root "a" | "b"\ne ::= "c"?',
    "left recursion after some text": 'root ::= "x" r\nr ::= e (r "a") | "b"\ne ::= f\nf ::=',
    "only a comment": "# nothing",
    "empty": "",
    "not text": b'root ::= "a"',
    "surrogate": 'root ::= "\ud800"',
    "cut short by a zero": 'root ::= "a"\0 "b"',
    "too many repeats": 'root ::= "a"{99999999}',
    "unknown token": "root ::= <[99999]>",
    "too deep": "root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000,
}


@pytest.mark.parametrize("name", BAD_GRAMMARS)
def test_a_bad_grammar_is_one_clear_error(name, engine, capfd):
    with refused("^grammar: "):
        engine.generate(PROMPT, grammar=BAD_GRAMMARS[name], max_tokens=20)
    assert not capfd.readouterr().err
    assert len(engine.generate(PROMPT, max_tokens=5).tokens) == 5
