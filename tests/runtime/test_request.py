"""The options that the library shares with the server's clients."""

import numpy as np
import pytest

import dflash_gguf as dg
from support.scripts import some_tokens
from support.tokenizer import CHAT_TEMPLATE, EOS

HELLO = [{"role": "user", "content": "Hello"}]
BEGUN = [*HELLO, {"role": "assistant", "content": "123"}]


@pytest.fixture(scope="module")
def plain(pair, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "effort.jinja"
    template.write_text("{{ enable_thinking }} {{ reasoning_effort }}" + CHAT_TEMPLATE)
    with dg.Engine(pair()[0], threads=1, chat_template_file=template) as engine:
        yield engine


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({}, 1),
        ({"min_tokens": 3}, 4),
        ({"ignore_eos": True}, 9),
        ({"ignore_eos": True, "regex": "1"}, 2),
        ({"ignore_eos": True, "grammar": 'root ::= "1"'}, 2),
    ],
)
def test_the_end_can_be_put_off(options, length, plain):
    result = plain.generate("Hi", raw=True, logit_bias={EOS: 100}, max_tokens=9, **options)
    assert len(result.tokens) == length


def test_an_engine_knows_its_context(plain, open_engine):
    assert (plain.context, open_engine(case=None, context=100).context) == (2048, 100)


def test_the_cache_can_be_passed_over(plain):
    cached = [
        plain.generate(some_tokens(30), max_tokens=1, cache_prompt=reuse).stats.cached_tokens
        for reuse in (True, True, False)
    ]
    assert cached[1:] == [29, 0]


def test_a_prompt_scores_as_it_did_when_it_was_an_answer(plain):
    start = some_tokens(5)
    made = plain.generate(start, max_tokens=6, logprobs=2)
    scored = plain.generate(start + made.tokens, max_tokens=1, logprobs=2, prompt_logprobs=True)
    assert made.prompt_logprobs == []
    assert [x.token for x in scored.prompt_logprobs] == start[1:] + made.tokens
    for again, first in zip(scored.prompt_logprobs[4:], made.logprobs, strict=True):
        assert [x.token for x in again.top] == [x.token for x in first.top]
        np.testing.assert_allclose(again.logprob, first.logprob, atol=1e-3)


def test_an_answer_goes_on_from_the_last_message(plain):
    tokens = plain.tokenize(BEGUN, continue_final_message=True)
    assert tokens == [*plain.tokenize(HELLO), *b"123"]
    result = plain.generate(BEGUN, continue_final_message=True, max_tokens=5)
    assert result.tokens == plain.generate(tokens, max_tokens=5).tokens


def test_an_effort_reaches_the_template_unless_its_options_say_otherwise(plain):
    def tokens(**variables):
        return plain.tokenize(HELLO, template_options=variables)

    low = tokens(enable_thinking=True, reasoning_effort="low")
    assert plain.tokenize(HELLO, reasoning_effort="low") == low
    own = {"reasoning_effort": "low"}
    assert plain.tokenize(HELLO, reasoning_effort="high", template_options=own) == low


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (HELLO, {"min_tokens": -1}),
        (HELLO, {"ignore_eos": "yes"}),
        (HELLO, {"cache_prompt": 0}),
        (HELLO, {"prompt_logprobs": 3}),
        (HELLO, {"parallel_tool_calls": "no"}),
        (HELLO, {"reasoning_budget": -1}),
        (HELLO, {"reasoning_effort": "great"}),
        (HELLO, {"continue_final_message": True}),
        ([1, 2], {"continue_final_message": True}),
        (BEGUN, {"regex": "a", "continue_final_message": True}),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(prompt, options, plain):
    with pytest.raises(dg.DFlashError) as caught:
        plain.generate(prompt, **options)
    assert caught.value.subject == next(iter(options))
