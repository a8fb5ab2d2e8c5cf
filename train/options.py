"""The arguments of `train_draft`, and what it reports."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from ..formats.errors import StrPath
from ..formats.prompts import TaskPrompt
from ..runtime.checks import MAX_POSITION, check_number, check_type, check_whole
from ..runtime.options import Messages, Options, check_folder, check_path, check_switch

Stage = Literal["recording", "training", "measuring"]
Prompts = StrPath | Sequence[str | Messages | TaskPrompt]


@dataclass(frozen=True)
class TrainingProgress:
    """Where a training stands. The times include earlier runs in the same folder."""

    stage: Stage
    seconds: float
    budget_seconds: float
    recorded_tokens: int
    # On the held-out answers, once it has been measured.
    tokens_per_round: float | None


@dataclass(frozen=True)
class TrainingResult:
    """The draft, and what it did in the engine on held-out prompts."""

    checkpoint: Path
    # The checkpoint, converted for our engine and for llama.cpp.
    draft: Path
    minutes: float
    recorded_tokens: int
    # With the draft's whole block, on the held-out answers: of the draft that `start` named, if
    # any, and of the new one.
    start_tokens_per_round: float | None
    tokens_per_round: float
    # Decoding speeds over plain decoding's, on so many prompts.
    prompts: int
    speedup: float
    worst_speedup: float
    lookup_speedup: float
    pays: bool


def _prompts(name: str, value: object) -> None:
    check_type(name, value, str | os.PathLike | list | tuple, "a file's path or a list of prompts")


def _progress(name: str, value: object) -> None:
    check_type(name, value, Callable, "a function of a TrainingProgress")  # type: ignore[arg-type]


@dataclass(frozen=True)
class TrainingArgs(Options):
    """The arguments of `train_draft`. Those without a check are the engine's to check."""

    target: Annotated[StrPath, check_path]
    output: Annotated[StrPath, check_folder]
    _: KW_ONLY
    prompts: Annotated[Prompts | None, _prompts] = None
    minutes: Annotated[float, partial(check_number, low=0.01, high=1e6)] = 60.0
    start: Annotated[StrPath | None, check_path] = None
    # In GiB.
    disk: Annotated[float, partial(check_number, low=0.001, high=1 << 20)] = 20.0
    max_tokens: Annotated[int, partial(check_whole, low=16, high=MAX_POSITION)] = 384
    raw: Annotated[bool, check_switch] = False
    thinking: Annotated[bool | None, check_switch] = None
    context: int | None = None
    lora: StrPath | None = None
    threads: int | None = None
    gpu_layers: int | None = None
    progress: Annotated[Callable[[TrainingProgress], object] | None, _progress] = None
