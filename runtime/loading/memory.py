"""Whether models fit in memory. The system would grant too much, and then kill the process."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from ...cython_ext import kernels
from ...formats.errors import DFlashError
from ...formats.gguf.header import TensorInfo
from ...formats.gguf.tensor_types import TensorType
from ...formats.target.file import TargetFile
from ...validate.kinds import Draft
from ...validate.memory import AUTO_ROWS, DEFAULT_CONTEXT, cache_memory, format_bytes, matrices_of
from ..options import CACHE_TYPES, MAX_CONTEXT, EngineConfig
from ..system import free_memory, free_ram

_CONTEXT_STEP = 1024
# A hybrid keeps a state for each row that it may roll back, so many slots get fewer rows each.
_LEAST_AUTO_ROWS = 4
# Of one text's recurrent states, and the share of the free memory that those of all may take.
_MOST_SAVED, _SAVED_SHARE = 6, 0.25


@dataclass(frozen=True)
class Footprint:
    """Bytes that, unlike a mapped file's, the system cannot take back."""

    # The caches that `context` sizes, and those that `draft_context` does.
    caches: int = 0
    rings: int = 0
    # The repacked copies of the weights, which can be done without.
    packed: int = 0
    # The types of those weights.
    types: frozenset[TensorType] = frozenset()

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.caches + other.caches,
            self.rings + other.rings,
            self.packed + other.packed,
            self.types | other.types,
        )

    def leaves_room_to_repack(self) -> bool:
        """Whether all of it fits. Raises if not even the caches do."""
        needed, free = self.caches + self.rings, free_memory()
        if needed > free:
            option = "context" if self.caches >= self.rings else "draft_context"
            cause = f"the caches need {format_bytes(needed)} of memory"
            fix = "Lower it or the parallel generations, or use --cache-type q8_0."
            raise DFlashError(option, f"{cause}, and {format_bytes(free)} is free", fix)
        return needed + self.packed <= free


def widest_round(config: EngineConfig) -> int:
    """The rows of one sequence that a hybrid can roll back by snapshots."""
    auto_rows = max(AUTO_ROWS // config.parallel, _LEAST_AUTO_ROWS)
    return auto_rows if config.width == "auto" else config.width


def roomy_context(file: TargetFile, draft: Draft | None, config: EngineConfig) -> int:
    """The longest context whose caches take at most half of the memory that the weights leave."""

    def caches(context: int) -> int:
        footprint = model_footprint(file, config, context, widest_round(config) - 1)
        footprint += draft_footprint(draft, config, context) if draft else Footprint()
        return footprint.caches + footprint.rings

    weights = file.weight_bytes + (draft.memory(1).weights if draft else 0)
    budget, least = (free_ram() - weights) // 2, min(file.context_length, DEFAULT_CONTEXT)
    most = min(file.unscaled_context, MAX_CONTEXT)
    sizes = [*range(least, most, _CONTEXT_STEP), max(most, least)]
    return sizes[max(bisect_right(sizes, budget, key=caches) - 1, 0)]


def states_to_save(state_bytes: int, slots: int) -> int:
    """How many recurrent states each slot may keep, now that the models are loaded."""
    fit = int(_SAVED_SHARE * free_ram() / (slots * state_bytes))
    return max(1, min(fit, _MOST_SAVED))


def model_footprint(
    file: TargetFile, config: EngineConfig, context: int, snapshots: int
) -> Footprint:
    """That of a target."""
    cells, state = cache_memory(file, context, snapshots, CACHE_TYPES[config.cache_type])
    caches = config.parallel * cells + config.slots * state
    return Footprint(caches=caches) + _packed(matrices_of(file))


def draft_footprint(draft: Draft, config: EngineConfig, context: int) -> Footprint:
    """That of a draft, for texts of `context` tokens."""
    seen = context if draft.sees_whole_text else min(context, config.draft_context)
    needs = draft.memory(seen, CACHE_TYPES[config.cache_type])
    caches = config.parallel * needs.cells + config.slots * needs.state
    return Footprint(caches=caches, rings=config.slots * needs.ring) + _packed(needs.matrices)


def _packed(tensors: Iterable[TensorInfo]) -> Footprint:
    packed = [tensor for tensor in tensors if len(tensor.shape) > 1 and kernels.packs(tensor.type)]
    return Footprint(packed=sum(t.nbytes for t in packed), types=frozenset(t.type for t in packed))
