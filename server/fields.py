"""The fields that the bodies of all the APIs share, and their limits."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, AliasPath, BaseModel, Field, StringConstraints, model_validator

from .foreign_fields import restated
from .unsupported import refuse_unsupported

MAX_BODY_BYTES = 8 << 20
MAX_BODY_VALUES = 1 << 18
MAX_CHOICES = 16

_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.I)
ANY_OBJECT = {"type": "object"}

Json = dict[str, Any]
Stop = Annotated[str, StringConstraints(max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=64)]


def _without_nulls(data: Json) -> Json:
    return {name: value for name, value in data.items() if value is not None}


def _without_half_characters(data: bytes) -> bytes:
    """JavaScript writes one where it has cut a string, and an agent then sends it in every turn."""
    if b"\\ud" not in data.lower():
        return data
    return _SURROGATE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)


class Fields(BaseModel):
    """Part of a body. Unknown fields are ignored, and null stands for the default."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """From a whole body."""
        return cls.model_validate_json(_without_half_characters(data))

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        return _without_nulls(data) if isinstance(data, dict) else data


class Schema(Fields):
    content: Json = Field(default={}, alias="schema")


class ResponseFormat(Schema):
    """Chat nests the schema in `json_schema`. Responses and Messages do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    def to_schema(self) -> Json | None:
        """What the answer has to match."""
        if self.type == "text":
            return None
        return (self.json_schema or self).content or dict(ANY_OBJECT)


class Sampling(Fields):
    """The fields that are options of the library under the same name."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    penalty_window: int | None = Field(
        None, validation_alias=AliasChoices("penalty_window", "repeat_last_n")
    )
    seed: int | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    json_schema: Json | None = None
    regex: str | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    cache_prompt: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    max_tokens: int | None = None
    stop: Stop | Stops | None = None


class Body(Sampling):
    """The fields of every route that generates."""

    stream: bool = False
    # Whose request it is. After `user` come OpenAI's newer name for it, and Anthropic's.
    cache_salt: Any = None
    user: Any = None
    safety_identifier: Any = None
    user_id: Any = Field(None, validation_alias=AliasPath("metadata", "user_id"))
    chat_template_kwargs: Json = {}
    grammar: str = ""
    response_format: ResponseFormat = ResponseFormat()
    verbosity: str | None = Field(
        None, validation_alias=AliasChoices("verbosity", AliasPath("text", "verbosity"))
    )
    # vLLM's. It is false by default for messages, and true for a text.
    add_special_tokens: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _restate(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        body = restated(_without_nulls(data))
        refuse_unsupported(body, obeyed=cls.model_fields)
        return body
