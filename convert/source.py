"""A draft on its way from a checkpoint or a GGUF to a new file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..formats.checkpoint.draft import open_checkpoint
from ..formats.checkpoint.model_card import card_entries
from ..formats.checkpoint.overrides import Overrides, flag_of, reorder_heads
from ..formats.draft.dialects import Provenance
from ..formats.draft.file import read_draft, refusal
from ..formats.draft.inventory import tensor_shapes
from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError, StrPath, warn
from ..formats.gguf.entries import Entry
from ..formats.gguf.faults import Defect
from ..formats.gguf.header import Header, read_header
from ..formats.gguf.weights import Weight
from ..formats.hub.resolve import origin_of, resolve_gguf
from ..formats.layout import Location
from .target import PairedTarget


@dataclass(frozen=True)
class SourceDraft:
    """`header` is that of the source if it is a GGUF. `path` is for messages.

    `card` holds the keys for the licence and base model of a checkpoint.
    """

    path: Path
    spec: DraftSpec
    weights: Mapping[str, Weight]
    provenance: Provenance
    files: tuple[Path, ...]
    header: Header | None = None
    mask_embedding: Weight | None = None
    card: Mapping[str, Entry] = field(default_factory=dict)


def from_checkpoint(
    location: Location, target: PairedTarget | None, overrides: Overrides, allow_unknown_keys: bool
) -> SourceDraft:
    """A checkpoint of any schema."""
    found = open_checkpoint(location, overrides, target, allow_unknown_keys=allow_unknown_keys)
    return SourceDraft(
        location.folder,
        found.spec,
        found.weights,
        Provenance(location.model_name, location.name, location.revision, found.target_name),
        location.model_files(),
        mask_embedding=found.mask_embedding,
        card=card_entries(location.folder, found.target_name),
    )


def from_gguf(
    name: StrPath, revision: str | None, target: PairedTarget | None, overrides: Overrides
) -> SourceDraft:
    """A GGUF of any dialect. The flags and the target mend what its converter left out."""
    file = read_draft(read_header(resolve_gguf(name, revision, draft=True)))
    for fault in file.faults:
        if fault.setting in overrides.given():
            continue
        if fault.setting is None:
            raise refusal(file, fault)
        fix = f"Give the value that it was trained with in {flag_of(fault.setting)}"
        if fault.defect != Defect.ASSUMED_KEY:
            raise DFlashError(file.path, fault.message, f"{fix}.")
        warn(f"{file.path}: {fault.message}. {fix}")
    spec, provenance = file.spec, file.provenance
    unsettled = spec.embedding_scale == 1 and not provenance.saw_target
    if target and target.embedding_scale != 1 and unsettled and not overrides.embedding_scale:
        spec = replace(spec, embedding_scale=target.embedding_scale)
        warn(
            f"{file.path}: it has no embedding scale, so it gets the target's, "
            f"{spec.embedding_scale:.4g}; if it was trained without, give --embedding-scale 1"
        )
    if spec.rope_factors and overrides.rope_theta:
        warn(f"{file.path}: its RoPE factors were made for the old base, and stay as they are")
    spec = overrides.apply(spec)
    if provenance.source is None:
        source, revision = origin_of(file.path)
        provenance = replace(provenance, source=source, revision=revision)
    shapes = tensor_shapes(spec)
    weights = {
        # ggml's quantiser stores a matrix of one row as a vector.
        role: Weight.stored(replace(info, shape=shapes[role]) if len(info.shape) == 1 else info)
        for role, info in file.tensors.items()
    }
    if overrides.rope_layout:
        weights |= reorder_heads(weights, spec, overrides.rope_layout)
    return SourceDraft(file.path, spec, weights, provenance, (file.path,), file.header)
