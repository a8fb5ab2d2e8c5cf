"""Whether models fit in memory. The system would grant too much, and then kill the process."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass

from ...cython_ext import kernels
from ...formats.errors import DFlashError
from ...formats.gguf.header import TensorInfo
from ...formats.gguf.tensor_types import TensorType
from ...formats.target.file import TargetFile
from ...validate.kinds import Draft
from ...validate.memory import cache_memory, format_bytes, matrices_of
from ..options import CACHE_TYPES, EngineConfig
from ..system import free_memory

_M_MMAP_THRESHOLD = -3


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


def keep_heap_small() -> None:
    """A ggml graph reserves megabytes that it hardly touches. Left to itself, glibc moves such
    blocks into the heap, which then grows by fragmentation as a draft's graphs are rebuilt."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)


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
