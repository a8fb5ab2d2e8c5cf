"""An estimate of the memory that a pair needs."""

from dataclasses import dataclass

from ..formats.draft_file import DraftFile
from ..formats.target_file import TargetFile
from ..formats.target_memory import cache_sizes

DEFAULT_CONTEXT = 4096
# The rows that libllama computes at once, by default.
_BATCH = 512
_F16, _F32 = 2, 4


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes by item, for one sequence of `context` tokens with f16 caches."""

    context: int
    items: dict[str, int]

    @property
    def total(self) -> int:
        """All items together."""
        return sum(self.items.values())


def format_bytes(size: int) -> str:
    """`size` in the unit that suits it."""
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1024:.1f} KiB"


def estimate_memory(draft: DraftFile, target: TargetFile, context: int | None) -> MemoryEstimate:
    """From the headers alone. Compute buffers depend on the back end, and are left out."""
    spec = draft.spec
    context = context or min(DEFAULT_CONTEXT, target.context_length)
    per_token, state = cache_sizes(target)
    rows = sum(min(layer.window or context, context) for layer in spec.layers)
    items = {
        "target weights": sum(tensor.nbytes for tensor in target.tensors.values()),
        "target K/V cache": per_token * context * _F16,
        # A hybrid keeps a snapshot for every row that may be rolled back.
        "target recurrent state and snapshots": state * (1 + spec.block_size) * _F32,
        "draft weights": sum(tensor.nbytes for tensor in draft.header.tensors.values()),
        "draft K/V cache": rows * 2 * spec.kv_head_count * spec.head_size * _F16,
        "captured features": min(context, _BATCH) * spec.feature_size * _F32,
        "logits of both": 2 * spec.block_size * target.vocab_size * _F32,
    }
    return MemoryEstimate(context, {item: size for item, size in items.items() if size})
