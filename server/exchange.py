"""What the APIs share: the fields that shape a generation, their limits, and `Exchange`."""

import hashlib
import json
import re
import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from pydantic import AliasChoices, AliasPath, BaseModel, Field, StringConstraints, model_validator

from ..cython_ext.model import Model
from ..runtime.options import Prompt
from ..runtime.results import Chunk, Result
from .errors import ApiError
from .foreign_fields import restated
from .generation import Generation

MAX_BODY_BYTES = 8 << 20
MAX_BODY_VALUES = 1 << 18
MAX_SCHEMA_BYTES = 128 << 10
MAX_CHOICES = 16

_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.I)

Json = dict[str, Any]
Stop = Annotated[str, StringConstraints(max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=64)]


class Fields(BaseModel):
    """Part of a body. Unknown fields are ignored, and null stands for the default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        return _without_nulls(data) if isinstance(data, dict) else data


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

    @model_validator(mode="before")
    @classmethod
    def _restate(cls, data: object) -> object:
        return restated(_without_nulls(data)) if isinstance(data, dict) else data


@dataclass
class Ask:
    """A body in the library's terms. Each of `prompts` gets `choices` generations."""

    prompts: list[Prompt]
    options: Json
    template_options: Json
    choices: int = 1


B = TypeVar("B", bound=Body)


class Exchange(ABC, Generic[B]):
    """One request in one API: what it asks for, and its answer, whole or as server-sent events."""

    body_type: type[B]
    id_prefix: str

    def __init__(self, data: bytes, name: str, model: Model) -> None:
        self.body = self.body_type.model_validate_json(_without_half_characters(data))
        self.name, self.model = name, model
        self.id, self.created = new_id(self.id_prefix), int(time.time())
        self.generations: list[Generation] = []

    @abstractmethod
    def ask(self) -> Ask:
        """What to generate."""

    @abstractmethod
    def whole(self) -> Json:
        """The answer, once every generation has its result."""

    def opening(self) -> str:
        """The events before the first token."""
        return ""

    def keep_alive(self) -> str:
        """Sent while nothing else is, as during a long prompt or tool call."""
        return ":\n\n"

    @abstractmethod
    def events(self, generation: Generation, chunk: Chunk) -> str:
        """The events for one chunk."""

    @abstractmethod
    def closing(self) -> str:
        """The events after the last chunk."""

    def failure(self, error: ApiError) -> str:
        """The events that end a stream which failed."""
        return event(error.for_openai())

    @property
    def results(self) -> list[Result]:
        """Those of the generations that have ended."""
        return [generation.result for generation in self.generations if generation.result]

    def _ask(self, prompts: list[Prompt], options: Json) -> Ask:
        """An API's own `options`, with those that all share."""
        body = self.body
        if body.grammar:
            message = "grammar: GBNF is not served. Use response_format or regex."
            raise ApiError(400, message, "grammar")
        given = {name: getattr(body, name) for name in Sampling.model_fields}
        given = {name: x for name, x in [*given.items(), *options.items()] if x is not None}
        for name in ("json_schema", "regex"):
            if len(json.dumps(given.get(name))) > MAX_SCHEMA_BYTES:
                message = f"{name}: it is over {MAX_SCHEMA_BYTES >> 10} KiB. Make it smaller."
                raise ApiError(400, message, name)
        owner = body.cache_salt, body.user, body.safety_identifier, body.user_id
        given["cache_salt"] = hashlib.sha256(json.dumps(owner).encode()).hexdigest()
        return Ask(prompts, given, body.chat_template_kwargs)


def _without_nulls(data: Json) -> Json:
    return {name: value for name, value in data.items() if value is not None}


def _without_half_characters(data: bytes) -> bytes:
    """JavaScript writes one where it has cut a string, and an agent then sends it in every turn."""
    if b"\\ud" not in data.lower():
        return data
    return _SURROGATE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)


def new_id(prefix: str) -> str:
    """A random id."""
    return prefix + secrets.token_hex(12)


def event(data: object, name: str | None = None) -> str:
    """One server-sent event. In ASCII, since some clients split lines at U+2028 too."""
    line = f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
    return f"event: {name}\n{line}" if name else line
