"""A field that would change the answer in any API or server is obeyed or refused."""

import json

import pytest
from pydantic import ValidationError

from dflash_gguf.runtime.text.sampling import in_range
from dflash_gguf.server.chat import Chat
from dflash_gguf.server.completions import Completion
from dflash_gguf.server.errors import ApiError
from dflash_gguf.server.messages import Messages
from dflash_gguf.server.responses import Responses
from dflash_gguf.server.unsupported import _UNSUPPORTED
from support.docs import ROOT

HELLO = [{"role": "user", "content": "Hello"}]
APIS = [Chat, Completion, Responses, Messages]


def ask(api, fields):
    body = {"messages": HELLO, "input": HELLO, "prompt": "Hello"} | fields
    return api(json.dumps(body).encode(), "name", None).ask()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"guided_json": {"const": 7}}, "7"),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"guided_regex": "ab{2}"}, "abb"),
        ({"guided_choice": ["a-b & #1. (é)~\n"]}, "a-b & #1. (é)~\n"),
        ({"structured_outputs": {"choice": ["yes"], "json": None}}, "yes"),
        ({"json_schema": {"const": 7}, "response_format": {"type": "json_object"}}, "7"),
        ({"regex": "[12]", "logit_bias": [[49, 99], [50, False]]}, "1"),
        ({"regex": "[12]", "logit_bias": {"49": False, "50": -99}}, "2"),
        ({"regex": "1{9}", "max_completion_tokens": 3}, "111"),
        ({"regex": "a{9}", "n_predict": 1, "mirostat": 0, "typical_p": 1.0, "lora": None}, "aa"),
    ],
)
def test_other_servers_fields_are_obeyed(fields, expected, server):
    answer = server.http.post("/v1/completions", json={"prompt": "Hi", "n_predict": 40} | fields)
    assert answer.json()["choices"][0]["text"] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2},
        {"stop_token_ids": [5]},
        {"guided_json": "{"},
        {"guided_choice": [1]},
        {"structured_outputs": []},
        {"guided_regex": "a", "regex": "b"},
        {
            "json_schema": {"const": 7},
            "response_format": {"type": "json_schema", "schema": {"const": 8}},
        },
        {"logit_bias": [["Hello", 1]]},
        {"samplers": ["temperature", "penalties", "top_k", "top_p", "min_p"]},
        {"adaptive_target": 0},
        {"prompt_logprobs": 0},
        {"add_generation_prompt": False},
        {"add_special_tokens": True},
        {"continue_final_message": True},
        {"echo": True},
        {"reasoning_effort": "great"},
    ],
    ids=str,
)
def test_other_servers_fields_are_never_ignored(fields, server):
    answer = server.http.post("/v1/chat/completions", json={"messages": HELLO} | fields)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("fields", "option", "value"),
    [
        ({"reasoning_budget": 0}, "reasoning_budget", 0),
        ({"thinking_token_budget": 5}, "reasoning_budget", 5),
        ({"thinking_budget_tokens": 5}, "reasoning_budget", 5),
        ({"reasoning_budget_tokens": 5}, "reasoning_budget", 5),
        ({"reasoning_budget_tokens": -1}, "reasoning_budget", None),
        ({"n_predict": 5}, "max_tokens", 5),
        ({"stop": "a"}, "stop", "a"),
        ({"extra_params": {"min_p": 0.5}}, "min_p", 0.5),
        ({"response_format": {"type": "json_object"}}, "json_schema", {"type": "object"}),
    ],
    ids=str,
)
def test_every_route_knows_other_names(api, fields, option, value):
    assert ask(api, fields).options.get(option) == value


def test_each_apis_own_fields():
    thinking = ask(Messages, {"thinking": {"type": "enabled", "budget_tokens": 1024}})
    assert thinking.options["reasoning_budget"] == 1024
    assert thinking.template_options == {"enable_thinking": True}
    beta = {"output_format": {"type": "json_schema", "schema": {"const": 7}}}
    assert ask(Messages, beta).options["json_schema"] == {"const": 7}
    assert ask(Responses, {"text": {"verbosity": "low"}}).template_options == {"verbosity": "low"}
    assert ask(Chat, {"n_cmpl": 3}).choices == 3


@pytest.mark.parametrize(
    ("api", "fields", "param"),
    [
        (Responses, {"n": 2}, "n"),
        (Responses, {"top_logprobs": 2}, "top_logprobs"),
        (Responses, {"include": ["message.output_text.logprobs"]}, "include"),
        (Responses, {"prompt": {"id": "pmpt_1"}}, "prompt.id"),
        (Responses, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (Messages, {"context_management": {"edits": [{"type": "compact"}]}}, "context_management"),
        (Messages, {"extra_params": {"mirostat": 2}}, "mirostat"),
        (Completion, {"add_special_tokens": False}, "add_special_tokens"),
    ],
)
def test_a_route_refuses_what_it_cannot_do(api, fields, param):
    with pytest.raises(ApiError) as caught:
        ask(api, fields)
    assert (caught.value.status, caught.value.param) == (400, param)


@pytest.mark.parametrize("value", [7, -7, "x", [[]], [[[], 1]], {"edits": 7}], ids=str)
def test_no_odd_value_is_our_own_failure(value):
    for field in [*_UNSUPPORTED, "extra_params", "structured_outputs", "logit_bias"]:
        name = field.partition(".")[0]
        try:
            ask(Messages, {name: value})
        except ApiError as error:
            assert error.status == 400
        except ValidationError as error:
            assert error.errors()[0]["loc"][0] == name


# What each sends with nothing turned on, less its texts.
CLIENTS = {
    "Codex": (
        "/v1/responses",
        {"input": HELLO, "instructions": "Hi", "tools": [{"type": "web_search"}], "store": False}
        | {"tool_choice": "auto", "parallel_tool_calls": False, "prompt_cache_key": "1"}
        | {"reasoning": {"effort": "xhigh", "summary": "auto"}, "text": {"verbosity": "low"}}
        | {"include": ["reasoning.encrypted_content"], "client_metadata": {}},
    ),
    "Claude Code": (
        "/v1/messages",
        {"thinking": {"type": "adaptive", "display": "omitted"}, "tools": []}
        | {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
        | {"output_config": {"effort": "high"}, "metadata": {"user_id": "1"}},
    ),
    "a front end for llama-server": (
        "/v1/chat/completions",
        {"samplers": "edskypmxt", "reasoning_format": "auto", "top_n_sigma": -1, "min_keep": 0}
        | {"dry_multiplier": 0, "dry_base": 1.75, "xtc_probability": 0, "xtc_threshold": 0.1}
        | {"adaptive_target": -1, "n_probs": 0, "logit_bias": [], "timings_per_token": True},
    ),
    "a client for vLLM": (
        "/v1/completions",
        {"prompt": "Hi", "best_of": 1, "n": 1, "logprobs": None, "skip_special_tokens": True}
        | {"add_special_tokens": True, "length_penalty": 1, "stop_token_ids": [], "top_k": -1},
    ),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_fields_that_are_turned_off_pass(client, server):
    route, fields = CLIENTS[client]
    answer = server.http.post(route, json={"messages": HELLO, "max_tokens": 1} | fields)
    assert answer.status_code == 200, answer.text


@pytest.mark.parametrize("stream", [False, True])
def test_the_reasoning_can_be_left_out(stream, agent):
    body = {"messages": HELLO, "temperature": 0, "stream": stream}
    texts = [
        agent.http.post("/v1/chat/completions", json=body | {"include_reasoning": x}).text
        for x in (True, False)
    ]
    assert [("Look" in text, "moment" in text) for text in texts] == [(True, True), (False, True)]


def test_the_manual_lists_every_refused_field():
    text = (ROOT / "docs" / "serving.md").read_text()
    assert [field for field in _UNSUPPORTED if f"`{field}`" not in text] == []


@pytest.mark.parametrize(("given", "seed"), [(-1, None), (2**32 - 1, None), (7, 7), (2**32, 1)])
def test_llama_servers_random_seed_is_random(given, seed):
    assert in_range({"seed": given}, 64)["seed"] == seed


def test_every_reasoning_item_of_a_turn_reaches_the_prompt():
    thoughts = [[{"type": "reasoning_text", "text": text}] for text in ("One. ", "Two.")]
    items = [{"type": "reasoning", "content": content} for content in thoughts]
    body = {"input": [{"role": "user", "content": "Hi"}, *items, {"role": "user", "content": "?"}]}
    [messages] = Responses(json.dumps(body).encode(), "model", None).ask().prompts
    assert messages[1]["reasoning"] == "One. Two."
