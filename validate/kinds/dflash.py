"""A DFlash draft in any dialect."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from gguf import GGMLQuantizationType as Type

from ...formats.draft.dialects import detect_dialect
from ...formats.draft.file import DraftFile, is_draft, read_draft, refusal
from ...formats.draft.other_ggufs import other_kind
from ...formats.gguf.header import Header
from ...formats.target.file import TargetFile
from ..engines import ENGINES, file_verdict
from ..findings import Finding
from ..memory import DraftMemory, feature_memory, ring_memory
from ..model_summary import summarise_tensors
from ..rules import contract, pair
from ..rules import engine as engine_rules
from ..rules import file as file_rules
from ..rules import source as source_rules
from ..rules import target as target_rules
from .base import Checked, Draft, Reader, Scope


@dataclass(frozen=True)
class DFlashDraft(Draft):
    """Reading it lists its faults, and raises none."""

    file: DraftFile

    @staticmethod
    def recognises(header: Header, read: Reader) -> bool:
        return bool(detect_dialect(header)) or (is_draft(header) and not other_kind([header]))

    @classmethod
    def read(cls, header: Header, read: Reader) -> Self:
        return cls(read_draft(header))

    @property
    def width(self) -> int:
        return self.file.spec.block_size

    def taps(self, target: TargetFile) -> Sequence[int]:
        return self.file.spec.taps(target.layer_count)

    def memory(self, context: int, cache_type: Type = Type.F16) -> DraftMemory:
        file = self.file
        return DraftMemory(
            weights=sum(tensor.nbytes for tensor in file.header.tensors.values()),
            matrices=[tensor for role, tensor in file.tensors.items() if role != "embedding"],
            rows=self.width,
            ring=ring_memory(file.spec, context, cache_type),
            features=feature_memory(file.spec.feature_size, context),
        )

    def quick_check(self, target: TargetFile) -> Iterator[Finding]:
        for finding in self._check_headers(target, d2t=True):
            yield pair.naming_the_target(finding, self.file)

    def check(self, scope: Scope) -> Checked:
        file, target = self.file, scope.target
        weights = file.header.local and not scope.header_only
        findings = list(self._check_headers(target, d2t=weights))
        if weights:
            findings += file_rules.check_weights(file)
        if target:
            findings += pair.check_fingerprint(file, target, not scope.header_only)
            findings += target_rules.check(target, scope.trial(target, self._capturable(target)))
        if scope.source is not None and file.sized:
            findings += source_rules.check(file, target, scope.source, weights)
        verdicts = {name: file_verdict(name, file, target, findings) for name in ENGINES}
        for name in scope.engines:
            findings += engine_rules.check(name, verdicts, file, target)
        findings = [pair.naming_the_target(finding, file) for finding in findings]
        return Checked(file.dialect, pair.io_mode(file, target), findings, verdicts, file.sized)

    def summary(self) -> dict[str, Any]:
        """Layer ids are 0-based layer outputs."""
        file = self.file
        if not file.sized:
            raise refusal(file, file.faults[0])
        return {
            "role": "draft",
            "dialect": file.dialect,
            "variant": file.spec.variant,
            **asdict(file.spec),
            "rope_theta": file.spec.rope.theta,
            "io_mode": pair.io_mode(file, None),
            "file_size": file.header.file_size,
            **summarise_tensors(file.header.tensors.values()),
            "provenance": asdict(file.provenance),
            "faults": [fault.message for fault in file.faults],
        }

    def _capturable(self, target: TargetFile) -> list[int]:
        """Its taps, less the layers that P005 has found not to exist."""
        pairs = zip(self.file.spec.target_layer_ids, self.taps(target), strict=True)
        return [tap for layer, tap in pairs if -1 <= layer < target.layer_count]

    def _check_headers(self, target: TargetFile | None, d2t: bool) -> Iterator[Finding]:
        file = self.file
        for fault in file.faults:
            yield contract.describe(file, fault) or file_rules.describe(fault)
        if not file.sized:
            return
        yield from file_rules.check_header(file)
        yield from contract.check(file)
        if target:
            yield from pair.check(file, target)
        yield from pair.check_layer_list(file, target)
        if d2t:
            vocab_size = target.vocab_size if target else file.spec.vocab_size
            yield from file_rules.check_d2t(file, vocab_size)
