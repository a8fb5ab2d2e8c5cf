"""Prompts, calls and constraints on every chat template that llama.cpp collects."""

import json
import re

import jsonschema
import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.target import model
from support.engines import scheduler_of
from support.reciters import (
    ALL_TEMPLATES,
    BOS,
    EOS,
    as_tokens,
    source_of,
    write_reciter,
    written_turn,
)
from support.replies import (
    QUESTION,
    calling,
    read,
    read_however_cut,
    rendered,
    steered,
    template_of,
)
from support.speakers import TOOLS

pytestmark = pytest.mark.filterwarnings("ignore:.*has no option enable_thinking")

# They write no calls of their own.
CALLLESS = re.compile(
    "SmolLM3|LFM2-8B|LFM2.5-Instruct|Distill-Llama|gemma-2|granite-3.3|rwkv|Phi-3.5"
)
CALLING = [name for name in ALL_TEMPLATES if not CALLLESS.search(name)]
THINKING = {"enable_thinking": True}
ARGUMENTS = {"city": "Zürich {a: [b]}", "days": 2}


@pytest.fixture(autouse=True)
def no_trial_load(monkeypatch):
    monkeypatch.setattr(model, "require_loadable", lambda *_: None)


def turn_of(name, arguments=ARGUMENTS, **fields):
    """The prompt, and the reply that the template itself writes."""
    function = {"name": "get_weather", "arguments": json.dumps(arguments)}
    # The chat layer reads no other id in Solar's calls.
    call = {"id": "call00001", "type": "function", "function": function}
    turn = {"role": "assistant", "content": "", "reasoning_content": "I wonder."}
    turn |= fields or {"tool_calls": [call]}
    return written_turn(source_of(name), QUESTION, turn, TOOLS, **THINKING)


def test_the_templates_are_there():
    assert len(CALLING) > 60 or not ALL_TEMPLATES


@pytest.mark.parametrize("name", CALLING)
def test_a_model_that_says_a_call_is_understood(name, tmp_path):
    prompt, reply = turn_of(name)
    path = write_reciter(tmp_path / "t.gguf", source_of(name), prompt, as_tokens(reply))
    options = {"tools": TOOLS, "template_options": THINKING, "max_tokens": 60}
    with dg.Engine(path, threads=1, context=8192) as engine:
        whole, chunks = (
            engine.generate(QUESTION, **options),
            list(engine.stream(QUESTION, **options)),
        )
    streamed = (
        "".join(chunk.reasoning for chunk in chunks),
        "".join(chunk.content for chunk in chunks),
        [(call.name, call.arguments) for chunk in chunks for call in chunk.tool_calls],
    )
    calls = [(call.name, call.arguments) for call in whole.tool_calls]
    wanted = "I wonder." * ("I wonder." in reply), "", [("get_weather", ARGUMENTS)]
    assert (whole.reasoning, whole.content, calls) == streamed == wanted
    assert len(whole.tokens) == len(as_tokens(reply.removesuffix("<|calls|>"))) + 1


@pytest.mark.parametrize("name", CALLING)
def test_a_call_that_is_cut_off_is_never_another_call(name):
    format = rendered(template_of(name), tools=TOOLS, template_options=THINKING).reply_format()
    reply = turn_of(name)[1]
    assert read_however_cut(format, reply)[1:] == ("", [("get_weather", ARGUMENTS)])
    for end in range(reply.index("rich"), len(reply), 3):
        _, content, calls = read(format, [reply[:end]])
        assert calls == [("get_weather", ARGUMENTS)] or (
            not calls and content.endswith(reply[end - 1])
        )


ITEM = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
NULL = {"type": "null"}
RICH = {
    "note": {"anyOf": [{"type": "string"}, NULL]},
    "tags": {"anyOf": [{"type": "array", "items": {"type": "string"}}, NULL]},
    "edits": {"type": "array", "items": ITEM | {"required": ["a", "b"]}},
    "exact": {"type": "boolean"},
}


@pytest.mark.parametrize("name", [name for name in CALLING if "command-r-plus" not in name])
def test_the_templates_own_way_with_lists_and_nulls_is_allowed(name, tmp_path):
    arguments = {"edits": [{"a": 1, "b": 2}] * 3, "exact": True, "note": None, "tags": ["x"]}
    # These write lists as Python does, or null in a way that their parsers do not read.
    if re.search("Seed|LFM2.5-(8B|VL)|MiniCPM", name):
        del arguments["edits"], arguments["tags"]
    if re.search("MiniMax-M3|DeepSeek-V(3.2|4)|gemma-4|MiniCPM", name):
        del arguments["note"]
    tools = [{"name": "get_weather", "parameters": {"type": "object", "properties": RICH}}]
    prompt, reply = turn_of(name, arguments)
    path = write_reciter(tmp_path / "t.gguf", source_of(name), prompt + reply, [])
    with dg.Engine(path, threads=1, context=8192) as engine:
        result = steered(engine, reply, tools=tools, template_options=THINKING)
        assert [call.arguments for call in result.tool_calls] == [arguments]
        if re.search("Nano-v2|Devstral|Solar", name):
            # The first two cannot write an answer after reasoning, and Solar's header is not read.
            return
        answer = turn_of(name, content="Call get_weather {now}.")[1]
        result = steered(engine, answer, tools=tools, template_options=THINKING)
        assert (result.content.strip(), result.tool_calls) == ("Call get_weather {now}.", [])


PLACE = {"properties": {"x": {"type": "integer", "minimum": 0, "maximum": 3}}, "required": ["x"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6, "pattern": "^[a-z]+$"},
        "unit": {"enum": ["C", "F"]},
        "at": {"$ref": "#/$defs/place"},
        "warm": {"type": "boolean"},
        "sky": {"anyOf": [{"enum": ["clear", "grey"]}, {"type": "null"}]},
        "days": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
    },
    "required": ["city", "unit", "at"],
    "$defs": {"place": {"type": "object", "additionalProperties": False} | PLACE},
}


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_a_random_model_is_held_to_the_tool_or_the_regex(name, tmp_path):
    prompt, reply = turn_of(name)
    path = write_reciter(tmp_path / "t.gguf", source_of(name), prompt + reply, [])
    tools = [{"name": "get", "parameters": SCHEMA}, {"name": "get_time"}]
    with dg.Engine(path, threads=1, context=8192, width=1) as engine:
        weights = scheduler_of(engine).target.weights
        markers = [t for t in range(256, 448) if weights.is_added(t) or not weights.piece(t)]
        bias = dict.fromkeys(range(128, 256), -100) | dict.fromkeys(markers, 3)
        # Or it may never close a call's id, which can be any string.
        bias[ord('"')] = 2
        options = {"temperature": 1, "max_tokens": 900, "reasoning_budget": 5}
        options |= {"logit_bias": bias | dict.fromkeys(weights.end_tokens, -5)}
        for seed, effort in enumerate([None, "high"]):
            options |= {"seed": seed, "reasoning_effort": effort}
            result = engine.generate(QUESTION, tools=tools, tool_choice="get", **options)
            assert result.tool_calls, result.text
            (call,) = result.tool_calls
            assert (result.finish_reason, result.content, call.name) == ("stop", "", "get")
            jsonschema.validate(call.arguments, SCHEMA)
            result = engine.generate(QUESTION, regex=r" </think>\d", **options)
            assert (result.finish_reason, result.content[:-1]) == ("stop", " </think>")


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_nothing_is_dropped_or_refused(name):
    messages = calling({"city": "Oslo"}, {"city": "Lima"})
    messages[2]["content"] = [{"type": "image", "source": {}}]
    messages[1]["tool_calls"][1]["function"]["arguments"] = '{"cut off'
    messages[0:0] = [
        {"role": "system", "content": "note0"},
        {"role": "developer", "content": "note1"},
    ]
    for number, role in enumerate(["assistant", "system", "user"], 2):
        messages.append({"role": role, "content": f"note{number}", "reasoning": "Hm."})
    nested = {
        "type": "object",
        "properties": {"postcode": {"type": "integer", "enum": [1, 2], "default": 1}},
    }
    schema = {"properties": {"to": {"$ref": "#/$defs/a"}}, "$defs": {"a": nested}}
    text = rendered(
        template_of(name), messages, [*TOOLS, {"name": "ship", "parameters": schema}]
    ).text
    words = ["The weather in a city", "Oslo", "cut off", "[image: not shown]", "sunid1"]
    words += [f"note{number}" for number in range(5)]
    # These write only the type of an argument.
    words += ["postcode"] * (not re.search("Seed|command-r-plus|functionary-medium-v3.2", name))
    assert [word for word in words if word not in text] == []


def user(text):
    return {"role": "user", "content": text}


CALL = {"name": "get_weather", "arguments": {"city": "Zürich", "days": 2}}
CHATS = [
    [user("Hi there, é")],
    [
        {"role": "system", "content": "Be brief."},
        user("Hi"),
        {"role": "assistant", "content": "Hello."},
        user("And\n\nyou?"),
    ],
]
CALLED = [
    user("Hi"),
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00000", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "call00000", "name": "get_weather", "content": "Sunny"},
]


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_ordinary_conversations_give_transformers_prompt(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    cases = [(chat, None, {}) for chat in CHATS]
    cases += [(CHATS[0], None, {"enable_thinking": value}) for value in (True, False)]
    # We list the tools for the first, and Jinja2 escapes the quotes in the second's.
    if name in CALLING and not re.search("DeepSeek-(R1|V3.1)|functionary-medium-v3.1", name):
        cases += [(CHATS[1], TOOLS, {}), (CALLED, TOOLS, {})]
    for messages, tools, options in cases:
        ours = rendered(template_of(name), messages, tools, template_options=options).text
        variables = {"bos_token": BOS, "eos_token": EOS, "add_generation_prompt": True} | options
        try:
            (theirs,), _ = render_jinja_template(
                [messages], tools, chat_template=source_of(name), **variables
            )
        except Exception:
            # It needs tools, refuses a system message, or does what Jinja2's sandbox forbids.
            assert tools or len(messages) > 1 or re.search("tool_use|firefunction", name)
        else:
            assert ours == theirs
