"""An ordinary model's header as plain values."""

from collections import Counter
from collections.abc import Collection
from dataclasses import asdict
from math import prod
from typing import Any

from ..formats.gguf.header import TensorInfo
from ..formats.target.file import TargetFile
from ..formats.target.head import declared_head
from ..formats.target.kernels import TESTED, left_to_ggml
from .known_drafts import GENERAL, drafts_to_try


def summarise_model(target: TargetFile) -> dict[str, Any]:
    """`exact` is None where only loading the model can tell."""
    parts = list(left_to_ggml(target))
    known = bool(parts) or (target.architecture in TESTED and not target.foreign_types)
    head, drafts = declared_head(target), drafts_to_try(target)
    return {
        "role": "target",
        "name": target.name,
        "architecture": target.architecture,
        "layer_count": target.layer_count,
        "hidden_size": target.hidden_size,
        "context_length": target.context_length,
        "vocab_size": target.vocab_size,
        "has_chat_template": target.chat_template is not None,
        "weight_bytes": target.weight_bytes,
        **summarise_tensors(target.tensors.values()),
        "foreign_types": sorted(target.foreign_types),
        "left_to_ggml": parts,
        "exact": not parts if known else None,
        "mtp_head": head and {"layer_count": len(head.layers), "obstacle": head.obstacle},
        "known_drafts": [asdict(draft) for draft in drafts if draft != GENERAL],
        "auto_draft": next(map(asdict, drafts), None),
    }


def summarise_tensors(tensors: Collection[TensorInfo]) -> dict[str, Any]:
    """Their size and their types."""
    return {
        "parameters": sum(prod(tensor.shape) for tensor in tensors),
        "tensor_types": dict(Counter(tensor.type.name for tensor in tensors)),
    }
