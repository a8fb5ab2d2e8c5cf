"""Convert, validate and run DFlash drafts as GGUF.

The names in `__all__` are the public interface. Each is imported on first use, so that
validating a file does not load libllama.
"""

import importlib
import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .convert import convert_model
    from .engine import Engine
    from .formats.errors import DFlashError, DFlashWarning
    from .parts import Drafter, Target
    from .runtime.results import Chunk, Logprob, Result, Stats, ToolCall
    from .runtime.validation import validate_draft
    from .train.options import TrainingProgress, TrainingResult
    from .train.training import train_draft
    from .validate import Finding, Report

    __version__: str

__all__ = [
    "Chunk",
    "DFlashError",
    "DFlashWarning",
    "Drafter",
    "Engine",
    "Finding",
    "Logprob",
    "Report",
    "Result",
    "Stats",
    "Target",
    "ToolCall",
    "TrainingProgress",
    "TrainingResult",
    "convert_model",
    "train_draft",
    "validate_draft",
]

_HOMES = {
    ".convert": ("convert_model",),
    ".formats.errors": ("DFlashError", "DFlashWarning"),
    ".engine": ("Engine",),
    ".parts": ("Drafter", "Target"),
    ".runtime.results": ("Chunk", "Logprob", "Result", "Stats", "ToolCall"),
    ".runtime.validation": ("validate_draft",),
    ".train.options": ("TrainingProgress", "TrainingResult"),
    ".train.training": ("train_draft",),
    ".validate": ("Finding", "Report"),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:
    # A child that was forked during another thread's import would wait for it for ever.
    _importing = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_importing.acquire,
            after_in_parent=_importing.release,
            after_in_child=_importing.release,
        )

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("dflash-gguf")
        for module, names in _HOMES.items():
            if name in names:
                with _importing:
                    return getattr(importlib.import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
