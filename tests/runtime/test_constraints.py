import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest

from dflash_gguf.runtime.core import scheduler
from support.checkpoints import refused
from support.schemas import CLOSING_BIAS, SCHEMAS
from support.scripts import some_tokens

PROMPT = some_tokens(12)


@pytest.mark.parametrize("case", ["plain", None])
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_guesses_do_not_change_a_constrained_text(architecture, case, open_engine):
    with open_engine(architecture, case) as engine:
        for seed, schema in enumerate(SCHEMAS[::3]):
            options = {"json_schema": schema, "logit_bias": CLOSING_BIAS, "max_tokens": 60}
            options |= {"temperature": seed % 2, "seed": seed}
            texts = [engine.generate(PROMPT, width=w, **options).tokens for w in (1, "auto", 6)]
            assert texts == texts[:1] * 3


@pytest.mark.parametrize("width", ["auto", 8])
def test_forced_tokens_are_guessed(width, open_engine):
    text = "Nothing here is left to the model, 0123456789."
    result = open_engine(case=None).generate(PROMPT, regex=re.escape(text), width=width)
    assert (result.content, result.finish_reason) == (text, "stop")
    assert result.stats.tokens_per_round > 3
    assert result.stats.accepted_guesses > len(result.tokens) / 2
    assert result.stats.rejected_guesses == 0


def test_no_forbidden_guess_gets_a_row(engine, monkeypatch):
    rows, run_batch = [], scheduler.run_batch

    def recording(target, draft, batch):
        rows.extend(token for entry in batch if entry.guesses for token in entry.segment.tokens)
        return run_batch(target, draft, batch)

    monkeypatch.setattr(scheduler, "run_batch", recording)
    engine.generate(PROMPT, width=8, max_tokens=40)
    assert not set(rows) <= set(b"0123456789")
    rows.clear()
    assert re.fullmatch(r"\d{40}", engine.generate(PROMPT, regex=r"\d{40}", width=8).text)
    assert set(rows) <= set(b"0123456789")


def test_a_schema_cannot_turn_its_checks_off(engine):
    schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    with refused("^json_schema: .*uniqueItems"):
        engine.stream(PROMPT, json_schema=schema)


def test_a_tools_schema_binds_as_far_as_it_can(engine):
    items = {"type": "array", "uniqueItems": True, "maxItems": 1, "items": {"type": "boolean"}}
    tool = {"name": "f", "parameters": {"properties": {"a": items}, "required": ["a"]}}
    (call,) = engine.generate(
        "Hi", tools=[tool], tool_choice="f", logit_bias=CLOSING_BIAS
    ).tool_calls
    jsonschema.validate(call.arguments, tool["parameters"])
    with refused("^tools: .*uniqueItems"):
        engine.stream("Hi", tools=[tool | {"strict": True}], tool_choice="f")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    format: Path


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def test_what_pydantic_writes_is_taken(engine):
    schema = Owner.model_json_schema()
    for seed in range(4):
        options = {"logit_bias": CLOSING_BIAS | {ord(","): 0}, "temperature": 1, "seed": seed}
        assert Owner.model_validate_json(
            engine.generate(PROMPT, json_schema=schema, **options).text
        )


def test_a_subset_of_the_tools_can_be_required(engine):
    ahead = {"properties": {"a": {"type": "string", "pattern": "(?!b)"}}}
    tools = [{"name": "f"}, {"name": "g", "parameters": ahead}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"name": "g"}]}
    result = engine.generate("Hi", tools=tools, tool_choice=choice, logit_bias=CLOSING_BIAS)
    assert [call.name for call in result.tool_calls] == ["g"]


def chain_of_references(count):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"type": "null"}}}


EXPLODING = [{"anyOf": [{"required": [f"{i}{j}"]} for j in "abc"]} for i in range(30)]
BAD = {
    "not a schema": {"json_schema": "{}"},
    "unknown type": {"json_schema": {"type": "text"}},
    "nothing fits": {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
    "only itself": {"json_schema": {"$ref": "#"}},
    "a file": {"json_schema": {"$ref": "file:///missing.json"}},
    "not finite": {"json_schema": {"minimum": float("nan")}},
    "exploding": {"json_schema": {"allOf": EXPLODING}},
    "deep": {"json_schema": json.loads('{"items":' * 500 + "{}" + "}" * 500)},
    "syntax": {"regex": "(a"},
    "look-ahead": {"regex": "(?=a)a"},
    "nested": {"regex": "(" * 5000 + "a" + ")" * 5000},
    "ambiguous": {"regex": r"((\w*\s*){30}){300}x"},
    "overflowing the stack": {"json_schema": chain_of_references(20_000)},
    "two at once": {"regex": "a", "json_schema": {}},
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_constraint_is_one_short_error(name, engine, capfd):
    with refused("^(json_schema|regex): [^\\\\]") as caught:
        engine.generate(PROMPT, max_tokens=300, **BAD[name])
    assert len(str(caught.value)) < 400
    assert not capfd.readouterr().err
    assert len(engine.generate(PROMPT, max_tokens=5).tokens) == 5


def test_a_long_chain_of_references_is_followed(engine):
    assert engine.generate(PROMPT, json_schema=chain_of_references(100)).text == "null"


@pytest.mark.parametrize("pattern", ["a/b", "x\ny", "", r"é{2}\\/"])
def test_a_regex_may_hold_what_lark_would_read(pattern, engine):
    assert re.fullmatch(pattern, engine.generate(PROMPT, regex=pattern).text)


OSLO = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"], "type": "object"}


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_a_tools_schema_under_any_of_its_names(key, engine):
    tools = [{"name": "go", key: OSLO}]
    options = {"max_tokens": 60, "template_options": {"enable_thinking": False}}
    result = engine.generate("Hi", tools=tools, tool_choice="go", **options)
    assert [call.arguments for call in result.tool_calls] == [{"city": "Oslo"}]


def test_a_schema_in_openais_wrapper(engine):
    named = {"name": "place", "strict": True, "schema": OSLO | {"additionalProperties": False}}
    for wrapped in (named, {"type": "json_schema", "json_schema": named}):
        result = engine.generate("Hi", json_schema=wrapped, max_tokens=40)
        assert result.content == '{"city": "Oslo"}'


def test_a_pydantic_class_is_a_schema(engine):
    class Sky(pydantic.BaseModel, extra="forbid"):
        colour: Literal["blue", "grey"]

    class Weather(pydantic.BaseModel, extra="forbid"):
        sky: Sky
        wet: bool

    class Unwritable(pydantic.BaseModel):
        callback: Callable[[], None]

    options = {"logit_bias": CLOSING_BIAS, "max_tokens": 80}
    answer = engine.generate(PROMPT, json_schema=Weather, **options).content
    assert Weather.model_validate_json(answer).sky.colour in ("blue", "grey")
    with refused("Unwritable has no JSON Schema"):
        engine.generate(PROMPT, json_schema=Unwritable)
    with refused("or a pydantic class"):
        engine.generate(PROMPT, json_schema=Sky(colour="blue"))
