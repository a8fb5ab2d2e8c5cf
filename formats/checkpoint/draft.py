"""A draft checkpoint of any schema, as a `DraftSpec` and its weights by role."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..draft.inventory import tensor_shapes
from ..draft.spec import DraftSpec
from ..errors import DFlashError, StrPath, warn
from ..gguf.tensor_types import Shape
from ..gguf.weights import Weight
from ..hub.resolve import resolve_checkpoint
from ..layout import MASK_FILE, Location
from ..text import read_json
from .adapt import absolute_ids, adapt_inventory, add_one_to_norms, misshapen
from .config import Config
from .other_checkpoints import refuse_adapter, refuse_other_heads
from .overrides import Overrides, reorder_heads
from .pickles import load_pickle, pickled_weight
from .schemas import (
    Given,
    TargetFacts,
    check_unread_keys,
    draft_view,
    has_gemma_layers,
    read_spec,
    refuse_unsupported,
    target_depth,
)
from .schemas.names import is_unused, name_of, role_of
from .schemas.unsupported import feature_of_tensor
from .weight_files import read_weights

_AS_STATED = Overrides()


@dataclass(frozen=True)
class Checkpoint:
    """`weights` has every role of `spec`, rotated NeoX-style and with `d2t` as absolute ids.

    The exception is a `mask_embedding` without a table: `spec` then calls for an embedding,
    which is the target's with the mask token's row replaced.
    """

    spec: DraftSpec
    weights: Mapping[str, Weight]
    mask_embedding: Weight | None
    # The target that it was trained for, where the config says.
    target_name: str | None
    # The fields of `Overrides` for which the config left only a fallback.
    doubtful: tuple[str, ...]


def read_config(location: Location) -> Config:
    """The config of a DFlash draft or of a whole model. Any other checkpoint is refused."""
    refuse_adapter(location)
    if not os.path.lexists(location.config):
        fix = "Put the model's config.json beside its weights."
        raise DFlashError(location.folder, f"it has no {location.config.name}", fix)
    config = Config(location.config, read_json(location.config))
    refuse_other_heads(location, config)
    return config


def open_checkpoint(
    source: StrPath | Location,
    overrides: Overrides = _AS_STATED,
    target: TargetFacts | None = None,
    *,
    allow_unknown_keys: bool = False,
) -> Checkpoint:
    """Read the config and check the inventory against it. No weights are loaded yet."""
    location = source if isinstance(source, Location) else resolve_checkpoint(source)
    stated = draft_view(read_config(location))
    refuse_unsupported(stated)  # A refusal by name says more than a complaint about tensors would.
    weights = by_role(read_weights(location), gemma=has_gemma_layers(stated))
    if not stated.flag("has_embed_tokens", True):
        weights.pop("embedding", None)
    given = Given({role: weight.shape for role, weight in weights.items()}, target)
    spec, config = read_spec(stated, given, overrides)
    depth = target_depth(config, given)
    if target and depth != target.layer_count:
        warn(f"{config.path}: made for {depth} target layers; the target has {target.layer_count}")

    adapt_inventory(weights, spec, config)
    check_inventory(location, weights, tensor_shapes(spec))
    if config.flag("use_gemma_norm", False):
        add_one_to_norms(weights)
    neox = config.flag(config.spelling("rope_is_neox_style", "is_neox_style"), True)
    if layout := overrides.rope_layout or (None if neox else "interleaved"):
        weights |= reorder_heads(weights, spec, layout)
    if "d2t" in weights:
        spec = absolute_ids(weights, spec)
    mask = _mask_embedding(location.folder / MASK_FILE, spec)
    if mask:
        spec = replace(spec, own_embedding=True)
    verifier = config.section("speculators_config").section("verifier")
    target_name = verifier.text("name_or_path", "") or None
    check_unread_keys(stated, spec, allow=allow_unknown_keys)
    return Checkpoint(spec, weights, mask, target_name, tuple(config.doubts))


def holds_draft_tensors(location: Location) -> bool:
    """Whether its weights project a target's features, whatever its config calls it."""
    return {"fc", "feature_norm"} <= set(map(role_of, read_weights(location)))


def by_role(stored: Mapping[str, Weight], *, gemma: bool = False) -> dict[str, Weight]:
    """`stored` under its roles. A tensor with none is an error."""
    weights: dict[str, Weight] = {}
    for name, weight in stored.items():
        if is_unused(name):
            continue
        role = role_of(name, gemma=gemma)
        if role is None or role in weights:
            raise _left_over(weight)
        if weight.is_integer != (role == "d2t"):
            cause = f"tensor {name} has type {weight.type.name}"
            raise DFlashError(weight.path, cause, "Convert the original, unquantised weights.")
        weights[role] = weight
    return weights


def check_inventory(
    location: Location, weights: Mapping[str, Weight], shapes: Mapping[str, Shape]
) -> None:
    """Require exactly the roles of `shapes`, in those shapes."""
    if missing := [role for role in shapes if role not in weights]:
        others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        cause = f"tensor {name_of(missing[0])} is missing{others}"
        raise DFlashError(location.folder, cause, "Check that all of the weights are there.")
    for role, weight in weights.items():
        if role not in shapes:
            raise _left_over(weight)
        if weight.shape != shapes[role]:
            raise misshapen(weight, shapes[role])


def _left_over(weight: Weight) -> DFlashError:
    if feature := feature_of_tensor(weight.name):
        cause = f"{feature} is not supported (tensor {weight.name[:200]})"
        return DFlashError(weight.path, cause, "Use a draft of a supported family.")
    cause = f"tensor {weight.name[:200]} is left over: nothing in the config calls for it"
    return DFlashError(weight.path, cause, "Check that the config belongs to these weights.")


def _mask_embedding(path: Path, spec: DraftSpec) -> Weight | None:
    if not os.path.lexists(path):
        return None
    content = load_pickle(path)
    row = pickled_weight(path, "embedding", content.get("embedding"))
    if row.shape != (spec.hidden_size,) or row.is_integer:
        raise misshapen(row, (spec.hidden_size,))
    stated = content.get("mask_token_id")
    if not isinstance(stated, int) or stated != spec.mask_token_id:
        cause = f"it is for mask token {str(stated)[:40]}, but the draft's is {spec.mask_token_id}"
        raise DFlashError(path, cause, "Check that it belongs to this draft.")
    return row
