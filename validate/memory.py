"""An estimate of the memory that a pair needs."""

from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from ..formats.draft.spec import DraftSpec
from ..formats.gguf.header import TensorInfo
from ..formats.target.file import TargetFile
from ..formats.target.head import HeadFile
from ..formats.target.memory import cache_sizes, cell_size

DEFAULT_CONTEXT = 4096
# The most rows that `auto` verifies for one sequence.
AUTO_ROWS = 16
# The rows that libllama computes at once, by default.
_BATCH = 512
_F32 = 4


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes by item, for one sequence of `context` tokens with f16 caches."""

    context: int
    items: dict[str, int]

    @property
    def total(self) -> int:
        """All items together."""
        return sum(self.items.values())


@dataclass(frozen=True)
class DraftMemory:
    """What a draft needs, in bytes. Its caches are those of one text."""

    weights: int
    # The tensors that our kernels would repack.
    matrices: list[TensorInfo]
    # Of its widest round.
    rows: int
    # Texts that run together each need `cells`. Every text that is kept has its `state` and `ring`.
    cells: int = 0
    state: int = 0
    ring: int = 0
    features: int = 0


def format_bytes(size: int) -> str:
    """`size` in the unit that suits it."""
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1024:.1f} KiB"


def cache_memory(
    model: TargetFile, context: int, snapshots: int, kind: Type = Type.F16
) -> tuple[int, int]:
    """The bytes of one sequence's K/V cache, and of its recurrent state with `snapshots` more."""
    per_token, state = cache_sizes(model)
    return _size(per_token * context, kind), state * (1 + snapshots) * _F32


def head_cache_memory(head: HeadFile, context: int, kind: Type) -> int:
    """The bytes of one sequence's K/V cache in a head."""
    if head.kind == "assistant":
        return 0
    # Each trained layer runs in a context of its own, where libllama makes room for all of them.
    per_token = head.trained_steps * sum(cell_size(head, layer) for layer in head.layers)
    return _size(per_token * context, kind)


def matrices_of(model: TargetFile) -> list[TensorInfo]:
    """All its tensors but an embedding that is only looked up."""
    looked_up = {model.embedding.name} - {model.head.name}
    return [tensor for name, tensor in model.tensors.items() if name not in looked_up]


def feature_memory(size: int, context: int) -> int:
    """The bytes of one pass's captured features, which have `size` values a row."""
    return min(context, _BATCH) * size * _F32


def ring_window(spec: DraftSpec, context: int) -> int:
    """How many of a text's latest `context` tokens any layer of the draft sees."""
    return min(context, max(layer.window or context for layer in spec.layers))


def ring_memory(spec: DraftSpec, context: int, kind: Type) -> int:
    """The bytes of one sequence's K/V cache in a DFlash draft."""
    rows = len(spec.layers) * ring_window(spec, context)
    return _size(rows * 2 * spec.kv_head_count * spec.head_size, kind)


def estimate_memory(draft: DraftMemory, target: TargetFile, context: int) -> MemoryEstimate:
    """From the headers alone. Compute buffers depend on the back end, and are left out."""
    # A hybrid keeps a snapshot for every guess that may be rolled back.
    target_cache, state = cache_memory(target, context, AUTO_ROWS - 1)
    items = {
        "target weights": target.weight_bytes,
        "target K/V cache": target_cache,
        "target recurrent state and snapshots": state,
        "draft weights": draft.weights,
        "draft K/V cache": draft.cells + draft.state + draft.ring,
        "captured features": draft.features,
        "logits of both": 2 * draft.rows * target.vocab_size * _F32,
    }
    return MemoryEstimate(context, {item: size for item, size in items.items() if size})


def _size(values: int, kind: Type) -> int:
    length, size = GGML_QUANT_SIZES[kind]
    return values // length * size
