"""The options of an engine and of one generation. Each is one field, with its check and default."""

import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from functools import partial
from typing import Annotated, Any, Literal, Protocol, cast, get_args

from gguf import GGMLQuantizationType as Type

from ..formats.errors import DFlashError, StrPath
from ..validate.memory import DEFAULT_CONTEXT
from .checks import (
    MAX_POSITION,
    check_choice,
    check_json,
    check_number,
    check_type,
    check_whole,
    checked_list,
)

Width = int | Literal["auto"]
Messages = Sequence[Mapping[str, object]]


@dataclass(frozen=True)
class Infill:
    """The server's prompt for an editor. `line` is the part of the cursor's line before it."""

    prefix: str
    suffix: str
    line: str = ""
    # The names and texts of other files.
    files: tuple[tuple[str, str], ...] = ()
    # Whether to drop what is far from the cursor, as llama-server does.
    cut_to_fit: bool = False


class HasSchema(Protocol):
    """A pydantic model, without the time that importing pydantic takes."""

    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


Prompt = Infill | str | Messages | Sequence[int]
Progress = Callable[[int, int], object]
Check = Callable[[str, object], None]
CacheType = Literal["f16", "f32", "q8_0"]
Kernels = Literal[
    "auto", "ggml", "avx2", "avx512", "avx-vnni", "avx512-vnni", "avx512-bf16", "neon",
    "generic", "vnni-emulated",
]  # fmt: skip
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

CACHE_TYPES = {name: Type[name.upper()] for name in get_args(CacheType)}
KERNELS: tuple[str, ...] = get_args(Kernels)
# From the least reasoning to the most.
EFFORTS: tuple[str, ...] = get_args(Effort)
# The chat templates' variable that turns thinking on and off.
THINKING = "enable_thinking"
MAX_CONTEXT = 1 << 24
MAX_WIDTH = 64
MAX_PARALLEL = 64
MAX_THREADS = 512
MAX_LOGPROBS = 20
# In llama.cpp's API the next value stands for any seed.
MAX_SEED = 2**32 - 2


def check_width(name: str, value: object) -> None:
    """Require `auto` or a width that fits one pass."""
    if value != "auto":
        check_whole(name, value, 1, MAX_WIDTH)


def _whole(low: int, high: int) -> Check:
    return partial(check_whole, low=low, high=high)


def _number(low: float, high: float) -> Check:
    return partial(check_number, low=low, high=high)


def check_path(name: str, value: object) -> None:
    check_type(name, value, str | os.PathLike, "a path")


def check_folder(name: str, value: object) -> None:
    check_path(name, value)
    if value == "":
        raise DFlashError(name, "it is empty", "Give a folder's path.")


def check_switch(name: str, value: object) -> None:
    check_type(name, value, bool, "True, False or None")


def _strings(name: str, value: object) -> None:
    if not isinstance(value, str):
        for item in checked_list(name, value, "a list of strings"):
            check_type(name, item, str, "a string")


def _stops(name: str, value: object) -> None:
    _strings(name, value)
    if "" in as_strings(cast(Sequence[str], value)):
        raise DFlashError(name, "'' cannot end a text", "Give non-empty strings.")


def _schema(name: str, value: object) -> None:
    schema = as_schema(value)
    check_type(name, schema, dict, "a JSON Schema as a dict, or a pydantic class")
    check_json(name, schema, "Give a JSON Schema as a dict.")


def as_schema(value: Any) -> Any:
    """The option `json_schema` as a dict."""
    if not (isinstance(value, type) and hasattr(value, "model_json_schema")):
        return value
    from pydantic import PydanticUserError

    try:
        return value.model_json_schema()
    except PydanticUserError as error:
        cause = f"{value.__name__} has no JSON Schema ({error.message})"
        raise DFlashError("json_schema", cause, "Give its fields types that JSON has.") from None


def _regex(name: str, value: object) -> None:
    check_type(name, value, str, "a regular expression as a string")
    check_json(name, value, "Pass it as UTF-8.")


def _salt(name: str, value: object) -> None:
    check_type(name, value, str, "a string")


def _biases(name: str, value: object) -> None:
    check_type(name, value, Mapping, "a dict from token ids to numbers")
    for bias in cast(Mapping[object, object], value).values():
        check_number(name, bias, -math.inf, 1000)


def _temperature(name: str, value: object) -> None:
    if value != 0:
        # Logits are divided by it, so a smaller one overflows them.
        check_number(name, value, 1e-6, 1e6)


def _grammar(name: str, value: object) -> None:
    if not (isinstance(value, str) and value):
        raise DFlashError(name, "it is empty or not text", "Give a GBNF grammar.")
    if "\0" in value:
        raise DFlashError(name, "it holds a zero byte", r"Write that as \x00.")
    check_json(name, value, "Pass it as UTF-8.")


def _event(name: str, value: object) -> None:
    if not hasattr(value, "is_set"):
        raise DFlashError(name, "it is no event", "Give a threading.Event.")


def _callback(name: str, value: object) -> None:
    if not callable(value):
        raise DFlashError(name, "it cannot be called", "Give a function of two numbers.")


def as_strings(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """An option that takes one string or several."""
    return (value,) if isinstance(value, str) else tuple(() if value is None else value)


@dataclass(frozen=True)
class Options:
    """Runs the check in each field's annotation. None stands for the default."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is not MISSING:
                object.__setattr__(self, field.name, field.default)
            else:
                for check in getattr(field.type, "__metadata__", ()):
                    check(field.name, value)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Options):
    """Where and how a target and its draft run."""

    width: Annotated[Width, check_width] = "auto"
    parallel: Annotated[int, _whole(1, MAX_PARALLEL)] = 1
    conversations: Annotated[int, _whole(1, MAX_PARALLEL)] = 1
    context: Annotated[int | None, _whole(2, MAX_CONTEXT)] = None
    lora: Annotated[StrPath | None, check_path] = None
    draft_context: Annotated[int, _whole(1, MAX_CONTEXT)] = DEFAULT_CONTEXT
    threads: Annotated[int | None, _whole(1, MAX_THREADS)] = None
    kernels: Annotated[Kernels, partial(check_choice, choices=KERNELS)] = "auto"
    cache_type: Annotated[CacheType, partial(check_choice, choices=CACHE_TYPES)] = "f16"
    flash_attention: Annotated[bool | None, check_switch] = None
    gpu_layers: Annotated[int | None, _whole(-1, 1 << 16)] = None
    devices: Annotated[Sequence[str] | None, _strings] = ()
    rpc: Annotated[Sequence[str] | None, _strings] = ()

    @property
    def slots(self) -> int:
        """How many texts the caches keep. They share the cells of `parallel` contexts."""
        return max(self.parallel, self.conversations)


@dataclass(frozen=True)
class EngineArgs(EngineConfig):
    """The arguments of `Engine`."""

    target: Annotated[StrPath, check_path]
    draft: Annotated[StrPath | None, check_path] = None
    _: KW_ONLY
    chat_template_file: Annotated[StrPath | None, check_path] = None
    prompt_cache: Annotated[StrPath | None, check_folder] = None
    # In GiB.
    prompt_cache_size: Annotated[float, _number(0.001, 1 << 20)] = 10.0


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options):
    """How one answer is made. By default greedily, and to its end."""

    max_tokens: Annotated[int | None, _whole(1, MAX_POSITION)] = None
    min_tokens: Annotated[int, _whole(0, MAX_POSITION)] = 0
    ignore_eos: Annotated[bool, check_switch] = False
    raw: Annotated[bool, check_switch] = False
    suffix: Annotated[str | None, partial(check_type, kind=str | None, wanted="a string")] = None
    template_options: Mapping[str, object] | None = None
    continue_final_message: Annotated[bool, check_switch] = False
    reasoning_effort: Annotated[Effort | None, partial(check_choice, choices=EFFORTS)] = None
    reasoning_budget: Annotated[int | None, _whole(0, MAX_POSITION)] = None
    stop: Annotated[str | Sequence[str] | None, _stops] = ()
    temperature: Annotated[float, _temperature] = 0.0
    top_k: Annotated[int, _whole(0, MAX_POSITION)] = 0
    top_p: Annotated[float, _number(0, 1)] = 1.0
    min_p: Annotated[float, _number(0, 1)] = 0.0
    repeat_penalty: Annotated[float, _number(0.01, 100)] = 1.0
    frequency_penalty: Annotated[float, _number(-100, 100)] = 0.0
    presence_penalty: Annotated[float, _number(-100, 100)] = 0.0
    penalty_window: Annotated[int, _whole(0, MAX_CONTEXT)] = 64
    seed: Annotated[int | None, _whole(0, MAX_SEED)] = None
    grammar: Annotated[str | None, _grammar] = None
    json_schema: Annotated[Mapping[str, object] | type[HasSchema] | None, _schema] = None
    regex: Annotated[str | None, _regex] = None
    tools: Sequence[Mapping[str, object]] | None = None
    tool_choice: str | Mapping[str, object] = "auto"
    parallel_tool_calls: Annotated[bool, check_switch] = True
    logit_bias: Annotated[Mapping[int, float] | None, _biases] = None
    logprobs: Annotated[int | None, _whole(0, MAX_LOGPROBS)] = None
    prompt_logprobs: Annotated[bool, check_switch] = False
    cache_prompt: Annotated[bool, check_switch] = True
    cache_salt: Annotated[str, _salt] = ""
    width: Annotated[Width | None, check_width] = None
    cancel: Annotated[threading.Event | None, _event] = None
    progress: Annotated[Progress | None, _callback] = None

    @property
    def cancelled(self) -> bool:
        """Whether the caller has asked to stop."""
        return self.cancel is not None and self.cancel.is_set()


@dataclass(frozen=True)
class Request(SamplingParams):
    """The arguments of `Engine.generate` and `Engine.stream`."""

    prompt: Prompt
