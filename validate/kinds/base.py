"""What every kind of draft tells of itself, from headers alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

from gguf import GGMLQuantizationType as Type

from ...formats.draft.file import DraftFile
from ...formats.errors import StrPath
from ...formats.gguf.header import Header
from ...formats.target.file import TargetFile
from ...formats.target.head import HeadFile
from ..engines import Verdict
from ..findings import Finding
from ..memory import DraftMemory
from ..rules.pair import IoMode
from ..rules.probe import NO_ACCEPTANCE
from ..rules.target import TrialLoad

Role = Literal["draft", "target"]
# Gives the header of any split of a file.
Reader = Callable[[Path], Header]


class TryLoading(Protocol):
    """Asks libllama about a model, about capturing some of its layers, and about a head for it."""

    def __call__(
        self, model: TargetFile, layers: Sequence[int], head: HeadFile | None = None, /
    ) -> TrialLoad | None:
        """None if it cannot be asked."""


@dataclass(frozen=True)
class Scope:
    """What one validation covers."""

    target: TargetFile | None
    # The checkpoint to compare the draft with.
    source: StrPath | None
    # The engines whose refusal is an error.
    engines: list[str]
    header_only: bool
    trial: TryLoading


@dataclass(frozen=True)
class Checked:
    """What a validation found. `sized` is whether the draft's sizes could be read."""

    dialect: str
    io_mode: IoMode
    findings: list[Finding]
    verdicts: dict[str, Verdict]
    sized: bool = True


@dataclass(frozen=True)
class Draft(ABC):
    """A file that was given as the draft. `runtime/loading/drafts.py` makes a proposer of it."""

    file: DraftFile | TargetFile | HeadFile
    # What the file is on its own: an ordinary model could be a target too.
    role: ClassVar[Role] = "draft"
    # Whether `draft_context` does not limit it.
    sees_whole_text: ClassVar[bool] = False
    # What to do if the probe finds that it misses nearly every time.
    fix_if_missing: ClassVar[str] = NO_ACCEPTANCE.fix

    @staticmethod
    @abstractmethod
    def recognises(header: Header, read: Reader) -> bool:
        """Whether the file is of this kind, however faulty."""

    @classmethod
    @abstractmethod
    def read(cls, header: Header, read: Reader) -> Self:
        """From a file that it recognises."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The widest round that is worth measuring."""

    @property
    def batches(self) -> bool:
        """Whether it can follow several texts at once."""
        return True

    @property
    def head(self) -> HeadFile | None:
        """Its file, if libllama runs that beside the target."""
        return None

    def taps(self, target: TargetFile) -> Sequence[int]:
        """The target's layers whose outputs it reads."""
        return ()

    @abstractmethod
    def memory(self, context: int, cache_type: Type = Type.F16) -> DraftMemory:
        """What it needs to follow a text of `context` tokens."""

    @abstractmethod
    def quick_check(self, target: TargetFile) -> Iterator[Finding]:
        """The findings that could stop our runtime, which asks at every load."""

    @abstractmethod
    def check(self, scope: Scope) -> Checked:
        """All the rules."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """What `inspect` shows."""
