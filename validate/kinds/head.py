"""An MTP head, Gemma 4's assistant or an EAGLE-3 head as the draft."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from gguf import GGMLQuantizationType as Type

from ...formats.draft.other_ggufs import ASSISTANT, EAGLE, MTP_HEAD
from ...formats.errors import DFlashError
from ...formats.gguf.header import Header
from ...formats.target.architectures import (
    HEAD_STATE,
    HEAD_STATE_IS_LAST_LAYER,
    HEAD_STATE_OF_OUTPUTS,
)
from ...formats.target.file import TargetFile, read_splits
from ...formats.target.head import HeadFile, head_kind, read_head
from ..engines import HEAD_ENGINES, head_verdict
from ..findings import Finding
from ..memory import AUTO_ROWS, DraftMemory, feature_memory, head_cache_memory
from ..model_summary import summarise_tensors
from ..rules import engine as engine_rules
from ..rules import head as rules
from ..rules import target as target_rules
from .base import Checked, Draft, Reader, Scope

_USUAL_WIDTH = 4


@dataclass(frozen=True)
class HeadDraft(Draft):
    """libllama has its graph, and guesses one token in each pass of it."""

    file: HeadFile
    sees_whole_text: ClassVar[bool] = True
    fix_if_missing: ClassVar[str] = rules.OWN_HEAD

    @staticmethod
    def recognises(header: Header, read: Reader) -> bool:
        return head_kind(read_splits(header, read)) is not None

    @classmethod
    def read(cls, header: Header, read: Reader) -> Self:
        return cls(read_head(read_splits(header, read)))

    @property
    def width(self) -> int:
        steps = self.file.trained_steps
        return steps + 1 if steps > 1 else _USUAL_WIDTH

    @property
    def head(self) -> HeadFile:
        return self.file

    def taps(self, target: TargetFile) -> Sequence[int]:
        if self.file.kind != "eagle3":
            # The assistant needs a state only where it starts to guess.
            return (HEAD_STATE if self.file.kind == "mtp" else HEAD_STATE_OF_OUTPUTS,)
        last = target.layer_count - 1 if target.architecture in HEAD_STATE_IS_LAST_LAYER else None
        return [HEAD_STATE if layer == last else layer for layer in self.file.target_layer_ids]

    def memory(self, context: int, cache_type: Type = Type.F16) -> DraftMemory:
        file = self.file
        # Those inside the target count among the target's.
        own = [] if file.inside else list(file.tensors.values())
        read = max(len(file.target_layer_ids), 1) * file.target_hidden_size
        return DraftMemory(
            weights=sum(tensor.nbytes for tensor in own),
            matrices=[t for t in own if t != file.embedding or t == file.head],
            rows=AUTO_ROWS,
            cells=head_cache_memory(file, context, cache_type),
            features=feature_memory(read, context),
        )

    def quick_check(self, target: TargetFile) -> Iterator[Finding]:
        return rules.check(self.file, target)

    def check(self, scope: Scope) -> Checked:
        file, target = self.file, scope.target
        assert target
        for name in set(scope.engines).difference(HEAD_ENGINES):
            cause = f"what {name} does with {file.called} is not known here"
            raise DFlashError("--engine", cause, f"Choose {' or '.join(HEAD_ENGINES)}.")
        findings = list(rules.check(file, target))
        fits = not any(finding.stops for finding in findings)
        trial = scope.trial(target, self.taps(target), file) if fits else scope.trial(target, ())
        findings += target_rules.check(target, trial)
        if trial and trial.head_failure:
            findings.append(rules.NOT_RUN.finding(f"libllama cannot run it: {trial.head_failure}"))
        if file.header.local and target.header.local and not scope.header_only:
            findings += rules.check_weights(file, target)
        verdicts = {name: head_verdict(name, file, target, findings) for name in HEAD_ENGINES}
        for name in scope.engines:
            findings += engine_rules.check(name, verdicts, None, target)
        return Checked(file.kind, rules.io_mode(file, target), findings, verdicts)

    def summary(self) -> dict[str, Any]:
        """Layer ids are 0-based layer outputs."""
        file = self.file
        other = {"mtp": MTP_HEAD, "assistant": ASSISTANT, "eagle3": EAGLE}[file.kind]
        return {
            "role": other.role,
            "description": other.description,
            "fix": other.fix,
            "kind": file.kind,
            "architecture": file.architecture,
            "layer_count": len(file.layers),
            "hidden_size": file.hidden_size,
            "target_hidden_size": file.target_hidden_size,
            "target_layer_ids": file.target_layer_ids,
            "vocab_size": file.vocab_size,
            "draft_vocab_size": file.draft_vocab_size,
            "io_mode": rules.io_mode(file, None),
            "weight_bytes": sum(tensor.nbytes for tensor in file.tensors.values()),
            **summarise_tensors(file.tensors.values()),
            "obstacle": file.obstacle,
        }
