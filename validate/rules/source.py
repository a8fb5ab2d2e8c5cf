"""S: the file against the checkpoint that it was made from."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ...formats.checkpoint.draft import Checkpoint, open_checkpoint, read_config
from ...formats.checkpoint.overrides import Overrides, flag_of
from ...formats.checkpoint.schemas import draft_view, unstated
from ...formats.draft.dialects.lucebox import scales_like_gemma
from ...formats.draft.file import DraftFile
from ...formats.draft.spec import DraftSpec
from ...formats.errors import StrPath, warn
from ...formats.gguf.weights import Weight
from ...formats.hub.resolve import resolve_checkpoint
from ...formats.target.file import TargetFile
from ..findings import RECONVERT, Finding, Rule
from ..same_weights import allowed_error, is_copy
from .file import readable_weights

SETTING = Rule(
    "S001",
    "setting-differs-from-source",
    "error",
    "A value that changes the maths is not the checkpoint's. Converters are known to miss a "
    "nested RoPE base, block size or mask id, to drop windows, and to shift layer ids by one.",
    RECONVERT,
)
INVENTORY = Rule(
    "S002",
    "tensors-differ-from-source",
    "error",
    "A tensor of the checkpoint is absent from the file or has another shape, "
    "or the file has one that the checkpoint lacks.",
    RECONVERT,
)
WEIGHTS = Rule(
    "S003",
    "weights-differ-from-source",
    "error",
    "A tensor is further from the checkpoint's than its type explains: it is permuted, scaled, "
    "damaged, or from another revision of the weights.",
    RECONVERT,
)
WORST = Rule(
    "S004",
    "source-error",
    "info",
    "Says how many tensors were compared with the checkpoint, and the largest error among them.",
    "Nothing",
)

# These change no result, or come from the target, or show as tensors.
_NOT_COMPARED = ("context_length", "rope_sections", "vocab_size", "own_embedding", "own_head")


def _open(source: StrPath, spec: DraftSpec, target: TargetFile | None) -> Checkpoint:
    """Where the config leaves a value to a flag, the file's stands in, and so goes unchecked."""
    location = resolve_checkpoint(source)
    silent = unstated(draft_view(read_config(location)))
    if silent:
        flags = ", ".join(map(flag_of, silent))
        warn(f"{location.config}: it leaves {flags} open, so the file's own is not checked")
    # Unknown keys get a warning here: the rest can still be compared.
    return open_checkpoint(location, _as_in_file(spec, silent), target, allow_unknown_keys=True)


def _as_in_file(spec: DraftSpec, settings: Iterable[str]) -> Overrides:
    values: dict[str, Any] = asdict(spec) | {
        "target_layers": spec.target_layer_ids,
        "rope_theta": spec.rope.theta,
        "rope_dims": spec.rope.dims,
    }
    return Overrides(**{name: values[name] for name in settings})


def check(
    draft: DraftFile, target: TargetFile | None, source: StrPath, weights: bool
) -> Iterator[Finding]:
    """Compare every setting, the inventory and, if `weights`, every value."""
    checkpoint = _open(source, draft.spec, target)
    wanted = checkpoint.spec
    if draft.provenance.source and draft.spec.head_size == wanted.head_size:
        # We warned of these, so a file of ours may well have been given the flag.
        wanted = _as_in_file(draft.spec, checkpoint.doubtful).apply(wanted)
    if target is None and wanted.embedding_scale == 1 and scales_like_gemma(draft.spec):
        # Only the target could say whether this is right.
        wanted = replace(wanted, embedding_scale=draft.spec.embedding_scale)
    yield from _check_settings(draft.spec, wanted)
    for role, tensor in draft.tensors.items():
        # A self-contained file copies these two from the target.
        if role not in checkpoint.weights and role not in ("embedding", "head"):
            yield INVENTORY.finding(f"{tensor.name} is not in the checkpoint")
    if checkpoint.mask_embedding and "embedding" not in draft.tensors:
        yield INVENTORY.finding("the checkpoint's mask embedding is not in the file")
    stored = readable_weights(draft) if weights else {}
    errors: dict[str, float] = {}
    for role, original in checkpoint.weights.items():
        if role not in draft.tensors and role in ("embedding", "head"):
            yield from _check_borrowed(role, original, checkpoint, target, weights)
        elif role not in draft.tensors:
            yield INVENTORY.finding(f"the checkpoint's {original.name} is not in the file")
        elif (shape := draft.tensors[role].shape) != original.shape:
            shapes = f"{list(shape)}, and the checkpoint's {list(original.shape)}"
            yield INVENTORY.finding(f"{draft.tensors[role].name} has shape {shapes}")
        elif weight := stored.get(role):
            if role == "embedding" and checkpoint.mask_embedding:
                mask = checkpoint.mask_embedding.array()
                original = original.with_row(checkpoint.spec.mask_token_id, mask)
            errors[weight.name] = _relative_error(weight, original)
            yield from _judge(weight.name, weight, errors[weight.name])
    if table := stored.get("embedding"):
        yield from _check_mask_row(table, checkpoint)
    if errors:
        name = max(errors, key=errors.__getitem__)
        yield WORST.finding(f"of {len(errors)} tensors, {name} is furthest off: {errors[name]:.2%}")


def _check_borrowed(
    role: str, table: Weight, checkpoint: Checkpoint, target: TargetFile | None, weights: bool
) -> Iterator[Finding]:
    """`--io shared` leaves out a table that is a copy of the target's."""
    absent = f"the checkpoint's {table.name} is not in the file"
    if not (target and target.header.local and weights):
        yield INVENTORY.finding(f"{absent}, and only a --target's weights can show it to be a copy")
    elif checkpoint.spec.draft_vocab_size or not is_copy(
        table, Weight.stored(target.head if role == "head" else target.embedding)
    ):
        yield INVENTORY.finding(f"{absent}, and is no copy of the target's")


def _judge(subject: str, weight: Weight, error: float) -> Iterator[Finding]:
    if not error <= (allowed := 0 if weight.is_integer else allowed_error(weight.type)):
        yield WEIGHTS.finding(
            f"{subject} is off by {error:.2%}, and {weight.type.name} explains up to {allowed:.2%}"
        )


def _check_mask_row(table: Weight, checkpoint: Checkpoint) -> Iterator[Finding]:
    """By itself: one row is lost in a table's error, and the checkpoint may have no table."""
    mask, token = checkpoint.mask_embedding, checkpoint.spec.mask_token_id
    if mask and token < table.shape[0] and table.shape[1:] == mask.shape:
        wanted = Weight.held(mask.path, mask.name, mask.array()[None])
        error = _relative_error(table.take(np.array([token])), wanted)
        yield from _judge(f"the mask token's row of {table.name}", table, error)


def _relative_error(stored: Weight, original: Weight) -> float:
    difference = size = 0.0
    with np.errstate(all="ignore"):
        for piece in stored.pieces():
            wanted = original.array(*piece).astype(np.float64).ravel()
            gap = stored.array(*piece).ravel() - wanted
            difference += float(np.square(gap).sum())
            size += float(np.square(wanted).sum())
    return math.sqrt(difference / size) if size else math.sqrt(difference)


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, f"{path}.{key}" if path else key)
    else:
        yield path, value


def _settings(spec: DraftSpec) -> dict[str, Any]:
    fields = asdict(replace(spec, attention_scale=spec.attention_scale or spec.head_size**-0.5))
    layers = fields.pop("layers")
    fields["layer_count"] = len(layers)
    fields["layer_windows"] = [layer["window"] for layer in layers]
    fields["causal_layers"] = [layer["causal"] for layer in layers]
    fields["target_layer_ids"] = list(spec.target_layer_ids)
    return dict(_flatten({key: v for key, v in fields.items() if key not in _NOT_COMPARED}))


def _check_settings(spec: DraftSpec, original: DraftSpec) -> Iterator[Finding]:
    ours, theirs = _settings(spec), _settings(original)
    for name in ours | theirs:
        value, wanted = ours.get(name), theirs.get(name)
        if isinstance(value, float) and isinstance(wanted, int | float):
            if not math.isclose(value, wanted, rel_tol=1e-6):
                yield SETTING.finding(f"{name} is {value:.10g}, and the checkpoint's {wanted:.10g}")
        elif value != wanted:
            yield SETTING.finding(f"{name} is {value}, and the checkpoint's {wanted}")
