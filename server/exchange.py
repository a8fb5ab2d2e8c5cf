"""`Exchange`: a body becomes an `Ask`, and its generations an answer."""

import hashlib
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..cython_ext.model import Model
from ..runtime.options import Prompt
from ..runtime.results import Chunk, Result
from .errors import ApiError
from .fields import ANY_OBJECT, Body, Json, Sampling
from .generation import Generation
from .unsupported import unsupported

MAX_SCHEMA_BYTES = 128 << 10


@dataclass
class Ask:
    """A body in the library's terms. Each of `prompts` gets `choices` generations."""

    prompts: list[Prompt]
    options: Json
    template_options: Json
    choices: int = 1
    # Sees each chunk of its one generation, and says whether to end there.
    is_enough: Callable[[Chunk], bool] | None = None


B = TypeVar("B", bound=Body)


class Exchange(ABC, Generic[B]):
    """One request in one API: what it asks for, and its answer, whole or as server-sent events."""

    body_type: type[B]
    id_prefix: str

    def __init__(self, data: bytes, name: str, model: Model) -> None:
        self.body = self.body_type.parse(data)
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
        if body.add_special_tokens not in (None, options.get("raw", False)):
            raise unsupported("add_special_tokens")
        given = {name: getattr(body, name) for name in Sampling.model_fields}
        given = {name: x for name, x in [*given.items(), *options.items()] if x is not None}
        schemas = body.json_schema, options.get("json_schema"), body.response_format.to_schema()
        if (schema := _one_schema(schemas)) is not None:
            given["json_schema"] = schema
        for name in ("json_schema", "regex"):
            if len(json.dumps(given.get(name))) > MAX_SCHEMA_BYTES:
                message = f"{name}: it is over {MAX_SCHEMA_BYTES >> 10} KiB. Make it smaller."
                raise ApiError(400, message, name)
        owner = body.cache_salt, body.user, body.safety_identifier, body.user_id
        given["cache_salt"] = hashlib.sha256(json.dumps(owner).encode()).hexdigest()
        hints = {"verbosity": body.verbosity} if body.verbosity else {}
        return Ask(prompts, given, hints | body.chat_template_kwargs)


def _one_schema(given: Iterable[Json | None]) -> Json | None:
    """A format that only asks for JSON gives way to a schema in another field."""
    schemas = sorted((x for x in given if x is not None), key=lambda x: x == ANY_OBJECT)
    if any(schema not in (schemas[0], ANY_OBJECT) for schema in schemas):
        message = "json_schema: it cannot go with another schema. Give one."
        raise ApiError(400, message, "json_schema")
    return schemas[0] if schemas else None


def new_id(prefix: str) -> str:
    """A random id."""
    return prefix + secrets.token_hex(12)


def event(data: object, name: str | None = None) -> str:
    """One server-sent event. In ASCII, since some clients split lines at U+2028 too."""
    line = f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
    return f"event: {name}\n{line}" if name else line
