"""Sharing the time, and refusing a training that has too little time, disk or memory."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..formats.draft.inventory import tensor_shapes
from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError
from ..formats.target.file import TargetFile
from ..runtime.system import free_memory
from ..validate.memory import format_bytes
from .shards import row_bytes

_RECORDING_SHARE = 0.5
_MEASURING_SHARE, _MOST_MEASURING = 0.08, 90.0
_MOST_BETWEEN_SAVES = 60.0
# With less, a draft does not learn even the commonest phrases.
LEAST_TOKENS = 2000
# For each weight. On disk: the trainer's state twice over, the checkpoint and its GGUF.
_DISK_BYTES, _MEMORY_BYTES = 24, 40


@dataclass(frozen=True)
class Budget:
    """In seconds and bytes, over all runs in one folder."""

    seconds: float
    disk: int

    @property
    def recording(self) -> float:
        """How long to record."""
        return _RECORDING_SHARE * self.seconds

    def recording_left(self, recorded: float, spent: float) -> float:
        """How much longer to record. At least half of what time is left goes to training."""
        left = min(self.recording - recorded, (self.training_end - spent) / 2)
        # Less would hardly finish the answers that it began.
        return left if left > self.between_saves else 0.0

    @property
    def measuring(self) -> float:
        """How long to measure the draft in the engine."""
        return min(_MEASURING_SHARE * self.seconds, _MOST_MEASURING)

    @property
    def training_end(self) -> float:
        """When training has to stop."""
        return self.seconds - self.measuring

    @property
    def between_saves(self) -> float:
        """The most work that a kill may cost."""
        return min(self.seconds / 20, _MOST_BETWEEN_SAVES)

    def require_enough(self, spec: DraftSpec, tokens_per_second: float) -> None:
        """Refuse a budget in which too little would be recorded."""
        if (tokens := int(tokens_per_second * self.recording)) < LEAST_TOKENS:
            minutes = math.ceil(LEAST_TOKENS / tokens_per_second / _RECORDING_SHARE / 60)
            cause = f"this machine would record only about {tokens} tokens in that time"
            fix = f"Give at least {minutes}. A draft that pays takes far longer."
            raise DFlashError("minutes", cause, fix)
        if (tokens := self.disk // row_bytes(spec.feature_size)) < LEAST_TOKENS:
            least = LEAST_TOKENS * row_bytes(spec.feature_size) / 2**30
            cause = f"it would hold only {tokens} tokens of this target"
            raise DFlashError("disk", cause, f"Give at least {math.ceil(least * 1000) / 1000} GiB.")


def require_room(folder: Path, spec: DraftSpec, recording_bytes: float) -> None:
    """Refuse a disk that cannot take so much more of the recording, and the trainer's files."""
    needed, free = (
        int(recording_bytes) + _DISK_BYTES * _weights(spec),
        shutil.disk_usage(folder).free,
    )
    if needed > free:
        cause = f"training needs about {format_bytes(needed)}, and {format_bytes(free)} is free"
        raise DFlashError(
            folder, cause, "Free some space, lower --disk or choose another --output."
        )


def require_memory(target: TargetFile, spec: DraftSpec) -> None:
    """Refuse a draft whose training would be killed once the recording is done."""
    tables = len({target.embedding.name, target.head.name}) * spec.vocab_size * spec.hidden_size
    needed, free = _MEMORY_BYTES * _weights(spec) + 4 * tables, free_memory()
    if needed > free:
        cause = f"training needs about {format_bytes(needed)} of memory"
        fix = "Free some memory, or leave out --from to train a small draft."
        raise DFlashError(target.path, f"{cause}, and {format_bytes(free)} is free", fix)


def _weights(spec: DraftSpec) -> int:
    return sum(map(math.prod, tensor_shapes(spec).values()))
