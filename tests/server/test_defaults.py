"""`serve`'s flags are defaults: a request wins over them, and they win over the file."""

import json

import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.engine_core import EngineCore
from dflash_gguf.runtime.options import EngineArgs
from dflash_gguf.server.chat import Chat
from dflash_gguf.server.completions import Completion
from dflash_gguf.server.defaults import Defaults
from dflash_gguf.server.messages import Messages
from dflash_gguf.server.responses import Responses
from support.commands import assert_one_error, invoke
from support.server import Server
from support.speakers import TOOLS, WEATHER, write_speaker
from support.tokenizer import CHAT_TEMPLATE

HELLO = [{"role": "user", "content": "Hello"}]
OWN_SYSTEM = [{"role": "developer", "content": "Mine."}, *HELLO]
QUIET = {"template_options": {"enable_thinking": False}}
FORCED = {"tools": TOOLS, "tool_choice": "get_weather"}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    keys = {"general.sampling.temp": 0.25, "general.sampling.top_k": 7}
    path = write_speaker(tmp_path_factory.mktemp("t") / "t.gguf", CHAT_TEMPLATE, ["Hi"], keys=keys)
    with EngineCore(EngineArgs(path, threads=1)) as engine:
        yield engine.target


def request(target, flags, fields, api=Chat, system=None):
    body = {"messages": HELLO, "input": HELLO, "prompt": "Hello"} | fields
    ask = api(json.dumps(body).encode(), "name", None).ask()
    return Defaults(target, flags, system).request(ask, ask.prompts[0])


@pytest.mark.parametrize("api", [Chat, Completion, Responses, Messages])
def test_the_request_then_the_flag_then_the_file_then_llama_server(api, target):
    flags = {"temperature": 0.5, "min_p": 0.5, "max_tokens": 99, "stop": ["a"], "ignore_eos": True}
    flags |= {"parallel_tool_calls": False, "cache_prompt": False}
    made = request(target, flags, {"min_p": 0}, api)
    assert vars(made).items() >= (flags | {"min_p": 0, "top_k": 7, "top_p": 0.95}).items()


@pytest.mark.parametrize(
    ("flags", "fields", "expected"),
    [
        ({"reasoning_budget": 9}, {"reasoning_budget": -1}, {"reasoning_budget": None}),
        ({"reasoning_budget": 9}, {"thinking_budget_tokens": -1}, {"reasoning_budget": 9}),
        ({"stop": ["a"]}, {"stop": []}, {"stop": []}),
        (QUIET, {}, QUIET),
        (QUIET, {"reasoning_effort": "low"}, {"template_options": {}}),
        (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"enable_thinking": True}},
            {"reasoning_effort": None},
        ),
        ({"regex": "a"}, {"json_schema": {"const": 1}}, {"regex": None}),
        (FORCED, {"tools": [{"name": "f"}]}, {"tools": [{"name": "f"}], "tool_choice": "auto"}),
        ({"tool_choice": "none"}, {"tools": [WEATHER]}, {"tool_choice": "none"}),
    ],
)
def test_a_flag_gives_way_only_to_a_field_about_the_same(flags, fields, expected, target):
    assert vars(request(target, flags, fields)).items() >= expected.items()


def test_tools_and_a_system_message_are_for_chats_that_have_none(target):
    for api in (Chat, Responses, Messages):
        made = request(target, FORCED, {}, api, "Ours.")
        assert (made.prompt[0]["content"], made.tool_choice) == ("Ours.", "get_weather")
    assert request(target, {}, {"messages": OWN_SYSTEM}, system="Ours.").prompt == OWN_SYSTEM
    raw = request(target, FORCED, {}, Completion, "Ours.")
    assert (raw.prompt, raw.tools, raw.max_tokens) == ("Hello", None, 16)


def test_flags_reach_the_answers(files, library):
    flags = ["--temperature", 0, "--max-tokens", 7, "--system", "Be brief.", "--no-thinking"]
    with Server("--target", files[0], *flags, "--reasoning-budget", -1) as server:
        answer = server.openai.chat.completions.create(model="any", messages=HELLO)
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = library.generate(messages, max_tokens=7, **QUIET)
    assert answer.choices[0].message.content == expected.text


@pytest.mark.parametrize(
    ("flags", "subject"),
    [
        (["--top-p", 7], "top_p"),
        (["--regex", "("], "regex"),
        (["--logit-bias", "99999=1"], "logit_bias"),
        (["--tool-choice", "required"], "tool_choice"),
    ],
)
def test_a_bad_default_is_refused_at_the_start(flags, subject, files):
    result = invoke("serve", "--target", files[0], "--port", 0, "--threads", 1, *flags)
    assert_one_error(result, subject)


def test_a_model_that_cannot_chat_is_served_and_its_defaults_are_checked(tmp_path):
    path = write_speaker(tmp_path / "t.gguf", "{{ raise_exception('No.') }}", ["Hi"])
    with EngineCore(EngineArgs(path, threads=1)) as engine:
        assert request(engine.target, {"regex": "a"}, {}, Completion).regex == "a"
        with pytest.raises(dg.DFlashError, match="regex"):
            Defaults(engine.target, {"regex": "("}, None)
