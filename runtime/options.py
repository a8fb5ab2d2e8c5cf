"""The settings of an engine and of one generation, checked once."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from gguf import GGMLQuantizationType as Type

from ..formats.errors import DFlashError
from .checks import MAX_POSITION, check_choice, check_number, check_type, check_whole, checked_list

Width = int | Literal["auto"]

CACHE_TYPES = {"f16": Type.F16, "f32": Type.F32, "q8_0": Type.Q8_0}
KERNELS = ("auto", "ggml")
# The chat templates' variable that turns thinking on and off.
THINKING = "enable_thinking"
DEFAULT_CONTEXT = 4096
MAX_CONTEXT = 1 << 24
MAX_WIDTH = 64
MAX_THREADS = 512


def check_width(width: object) -> None:
    """Require `auto` or a width that fits one pass."""
    if width != "auto":
        check_whole("width", width, 1, MAX_WIDTH)


def _strings(name: str, value: object) -> tuple[object, ...]:
    items = [value] if isinstance(value, str) else checked_list(name, value, "a list of strings")
    for item in items:
        check_type(name, item, str, "a string")
    return tuple(items)


@dataclass(frozen=True)
class Setup:
    """Where and how a target and its draft run."""

    context: int | None = None
    draft_context: int = DEFAULT_CONTEXT
    threads: int | None = None
    kernels: str = "auto"
    cache_type: str = "f16"
    flash_attention: bool | None = None
    gpu_layers: int | None = None
    devices: Sequence[str] = ()
    rpc: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_whole("draft_context", self.draft_context, 1, MAX_CONTEXT)
        check_choice("kernels", self.kernels, KERNELS)
        check_choice("cache_type", self.cache_type, CACHE_TYPES)
        if self.context is not None:
            check_whole("context", self.context, 2, MAX_CONTEXT)
        if self.threads is not None:
            check_whole("threads", self.threads, 1, MAX_THREADS)
        if self.gpu_layers is not None:
            check_whole("gpu_layers", self.gpu_layers, -1, 1 << 16)
        check_type("flash_attention", self.flash_attention, bool | None, "True, False or None")
        for name in ("devices", "rpc"):
            object.__setattr__(self, name, _strings(name, getattr(self, name)))


class GenerationOptions(TypedDict, total=False):
    """The keyword arguments of `Engine.generate` and `Engine.stream`."""

    max_tokens: int | None
    raw: bool
    template_options: Mapping[str, object] | None
    stop: str | Sequence[str]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    penalty_window: int
    seed: int | None
    grammar: str | None
    width: Width | None
    cancel: threading.Event | None
    progress: Callable[[int, int], object] | None


@dataclass(frozen=True)
class Request:
    """`GenerationOptions` with their defaults: greedy, to the end of the answer."""

    max_tokens: int | None = None
    raw: bool = False
    template_options: Mapping[str, object] | None = None
    stop: str | Sequence[str] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_window: int = 64
    seed: int | None = None
    grammar: str | None = None
    width: Width | None = None
    cancel: threading.Event | None = None
    progress: Callable[[int, int], object] | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_whole("max_tokens", self.max_tokens, 1, MAX_POSITION)
        if self.temperature != 0:
            # Logits are divided by it, so a smaller one overflows them.
            check_number("temperature", self.temperature, 1e-6, 1e6)
        check_whole("top_k", self.top_k, 0, MAX_POSITION)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repeat_penalty", self.repeat_penalty, 0.01, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_whole("penalty_window", self.penalty_window, 0, MAX_CONTEXT)
        if self.seed is not None:
            # libllama reads the highest value as "any seed".
            check_whole("seed", self.seed, 0, 2**32 - 2)
        if self.grammar is not None and not (isinstance(self.grammar, str) and self.grammar):
            raise DFlashError("grammar", "it is empty or not text", "Give a GBNF grammar.")
        if self.grammar and "\0" in self.grammar:
            raise DFlashError("grammar", "it holds a zero byte", r"Write that as \x00.")
        if self.width is not None:
            check_width(self.width)
        object.__setattr__(self, "stop", _strings("stop", self.stop))
        if self.cancel is not None and not hasattr(self.cancel, "is_set"):
            raise DFlashError("cancel", "it is no event", "Give a threading.Event.")
        if self.progress is not None and not callable(self.progress):
            raise DFlashError("progress", "it cannot be called", "Give a function of two numbers.")

    @property
    def cancelled(self) -> bool:
        """Whether the caller has asked to stop."""
        return self.cancel is not None and self.cancel.is_set()
