"""A draft's or a target's header as plain values, for `inspect`."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import asdict
from math import prod
from typing import Any

from ..formats.causal_lm import open_causal_lm
from ..formats.checkpoint import read_config
from ..formats.draft_file import DraftFile, refusal
from ..formats.errors import DFlashError, StrPath
from ..formats.header import TensorInfo
from ..formats.hub import gguf_or_checkpoint, resolve_checkpoint
from ..formats.other_ggufs import OtherGguf
from ..formats.proposer_file import read_proposer
from ..formats.remote import header_reader
from ..formats.schemas import draft_view, is_draft_config
from ..formats.swap import needs_converting
from ..formats.target_file import TargetFile
from ..formats.target_kernels import TESTED, left_to_ggml
from .known_drafts import known_drafts
from .rules.pair import io_mode


def summarise(
    name: StrPath, describe_calls: Callable[[TargetFile], str | None] = lambda _: None
) -> dict[str, Any]:
    """What the header of `name` says. `role` tells which kind of file it is."""
    if (gguf := gguf_or_checkpoint(name)) is None:
        return _of_checkpoint(name)
    try:
        file = read_proposer(gguf, header_reader(gguf))
    except OtherGguf as other:
        return {"role": other.kind.role, "description": other.cause, "fix": other.fix}
    if isinstance(file, DraftFile):
        return _of_draft(file)
    return _of_target(file) | {"tool_calls": describe_calls(file)}


def _of_checkpoint(name: StrPath) -> dict[str, Any]:
    """Its name is enough to look its drafts up by. `refusal` is what `convert` has against it."""
    location = resolve_checkpoint(name, weights=False)
    config = read_config(location)
    if is_draft_config(draft_view(config)):
        raise needs_converting(name)
    refused = None
    try:
        open_causal_lm(location, config)
    except DFlashError as error:
        refused = f"{error.cause}. {error.fix}"
    known = [asdict(draft) for draft in known_drafts(location.name)]
    return {"role": "checkpoint", "name": location.name, "refusal": refused, "known_drafts": known}


def _of_draft(draft: DraftFile) -> dict[str, Any]:
    """Layer ids are 0-based layer outputs."""
    if not draft.sized:
        raise refusal(draft, draft.faults[0])
    spec = draft.spec
    return {
        "role": "draft",
        "dialect": draft.dialect,
        "variant": spec.variant,
        **asdict(spec),
        "rope_theta": spec.rope.theta,
        "io_mode": io_mode(draft, None),
        "file_size": draft.header.file_size,
        **_of_tensors(draft.header.tensors.values()),
        "provenance": asdict(draft.provenance),
        "faults": [fault.message for fault in draft.faults],
    }


def _of_target(target: TargetFile) -> dict[str, Any]:
    """`exact` is None where only loading the model can tell."""
    parts = list(left_to_ggml(target))
    known = bool(parts) or (target.architecture in TESTED and not target.foreign_types)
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
        **_of_tensors(target.tensors.values()),
        "foreign_types": sorted(target.foreign_types),
        "left_to_ggml": parts,
        "exact": not parts if known else None,
        "known_drafts": [asdict(k) for k in known_drafts(target.name or "", target.path.stem)],
    }


def _of_tensors(tensors: Collection[TensorInfo]) -> dict[str, Any]:
    return {
        "parameters": sum(prod(tensor.shape) for tensor in tensors),
        "tensor_types": dict(Counter(tensor.type.name for tensor in tensors)),
    }
