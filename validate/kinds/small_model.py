"""An ordinary language model as the draft."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from gguf import GGMLQuantizationType as Type

from ...formats.gguf.header import Header
from ...formats.target.file import TargetFile, read_target
from ..engines import ENGINES, small_model_verdict
from ..findings import Finding
from ..memory import AUTO_ROWS, DraftMemory, cache_memory, matrices_of
from ..model_summary import summarise_model
from ..report import SMALL_MODEL
from ..rules import engine as engine_rules
from ..rules import small_model as rules
from ..rules import target as target_rules
from .base import Checked, Draft, Reader, Role, Scope


@dataclass(frozen=True)
class SmallModelDraft(Draft):
    """It is a draft only beside a target."""

    file: TargetFile
    role: ClassVar[Role] = "target"
    fix_if_missing: ClassVar[str] = rules.SAME_FAMILY

    @staticmethod
    def recognises(header: Header, read: Reader) -> bool:
        return True

    @classmethod
    def read(cls, header: Header, read: Reader) -> Self:
        given = header.path
        return cls(read_target(given, lambda part: header if part == given else read(part)))

    @property
    def width(self) -> int:
        return 8

    @property
    def batches(self) -> bool:
        return self.file.shares_cache

    def shares_tokens_with(self, target: TargetFile) -> bool:
        """Whether an id means the same to both. Otherwise it drafts through text."""
        return not rules.mismatches(self.file, target)

    def memory(self, context: int, cache_type: Type = Type.F16) -> DraftMemory:
        file = self.file
        cells, state = cache_memory(file, context, 0, cache_type)
        return DraftMemory(file.weight_bytes, matrices_of(file), AUTO_ROWS, cells, state)

    def quick_check(self, target: TargetFile) -> Iterator[Finding]:
        return rules.check(self.file, target)

    def check(self, scope: Scope) -> Checked:
        file, target = self.file, scope.target
        assert target
        findings = [
            *rules.check(file, target),
            *target_rules.check(target, scope.trial(target, ())),
            *target_rules.check(file, scope.trial(file, ()), role="draft"),
        ]
        verdicts = {name: small_model_verdict(name, file, target, findings) for name in ENGINES}
        for name in scope.engines:
            findings += engine_rules.check(name, verdicts, None, target)
        return Checked(SMALL_MODEL, "self-contained", findings, verdicts)

    def summary(self) -> dict[str, Any]:
        return summarise_model(self.file)
