"""A draft on its way from a checkpoint or a GGUF to a new file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..formats.checkpoint import open_checkpoint
from ..formats.dialects import Provenance
from ..formats.draft_file import read_draft, refusal
from ..formats.errors import DFlashError, StrPath, warn
from ..formats.faults import Defect
from ..formats.header import Header, read_header
from ..formats.hub import Location, origin_of, resolve_gguf
from ..formats.inventory import tensor_shapes
from ..formats.spec import DraftSpec
from ..formats.weights import Weight
from .target import Target


@dataclass(frozen=True)
class Draft:
    """`header` is that of the source if it is a GGUF. `path` is for messages."""

    path: Path
    spec: DraftSpec
    weights: Mapping[str, Weight]
    provenance: Provenance
    files: tuple[Path, ...]
    header: Header | None = None
    mask_embedding: Weight | None = None


def from_checkpoint(
    location: Location,
    target: Target | None,
    mask_token_id: int | None,
    target_layers: Sequence[int] | None,
) -> Draft:
    """A checkpoint of any schema."""
    found = open_checkpoint(
        location, mask_token_id=mask_token_id, target_layers=target_layers, target=target
    )
    return Draft(
        location.folder,
        found.spec,
        found.weights,
        Provenance(location.model_name, location.name, location.revision),
        location.model_files(),
        mask_embedding=found.mask_embedding,
    )


def from_gguf(
    name: StrPath,
    revision: str | None,
    target: Target | None,
    mask_token_id: int | None,
    target_layers: Sequence[int] | None,
) -> Draft:
    """A GGUF of any dialect. The flags and the target mend what its converter left out."""
    file = read_draft(read_header(resolve_gguf(name, revision)))
    for fault in file.faults:
        if fault.defect == Defect.ASSUMED_KEY:
            warn(f"{file.path}: {fault.message}; converting the checkpoint is safer")
        elif fault.defect != Defect.MASK:
            raise refusal(file, fault)
        elif mask_token_id is None:
            raise DFlashError(file.path, fault.message, "Give the id with --mask-token-id.")
    spec, provenance = file.spec, file.provenance
    if mask_token_id is not None:
        spec = replace(spec, mask_token_id=mask_token_id)
    if target_layers is not None:
        if len(target_layers) != len(spec.target_layer_ids):
            cause = f"the draft takes {len(spec.target_layer_ids)} layers, not {len(target_layers)}"
            raise DFlashError("--target-layers", cause, "List as many as it was trained with.")
        spec = replace(spec, target_layer_ids=tuple(target_layers))
    if provenance.source is None:
        if target and spec.embedding_scale == 1:
            spec = replace(spec, embedding_scale=target.embedding_scale)
        source, revision = origin_of(file.path)
        provenance = replace(provenance, source=source, revision=revision)
    shapes = tensor_shapes(spec)
    weights = {
        # ggml's quantiser stores a matrix of one row as a vector.
        role: Weight.stored(replace(info, shape=shapes[role]) if len(info.shape) == 1 else info)
        for role, info in file.tensors.items()
    }
    return Draft(file.path, spec, weights, provenance, (file.path,), file.header)
