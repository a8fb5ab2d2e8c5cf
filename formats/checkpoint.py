"""A draft checkpoint of any schema, as a `DraftSpec` and its weights by role."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from .config import Config
from .errors import DFlashError, StrPath, warn
from .hub import MASK_FILE, Location, resolve_checkpoint
from .inventory import tensor_shapes
from .pickles import load_pickle, pickled_weight
from .schemas import Given, draft_view, read_spec, schema_of
from .schemas.names import FUSED_QKV, is_derived, name_of, role_of
from .spec import DraftSpec, Shape
from .text import read_json
from .weight_files import read_weights
from .weights import Weight

_ROTATED = ("q", "k", "q_bias", "k_bias", "q_norm", "k_norm")


class TargetFacts(Protocol):
    """What a draft's config may leave to its target."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def layer_count(self) -> int: ...
    @property
    def embedding_scale(self) -> float: ...


@dataclass(frozen=True)
class Checkpoint:
    """`weights` has every role of `spec`, rotated NeoX-style and with `d2t` as absolute ids.

    The exception is a `mask_embedding` without a table: `spec` then calls for an embedding,
    which is the target's with the mask token's row replaced.
    """

    location: Location
    spec: DraftSpec
    weights: Mapping[str, Weight]
    mask_embedding: Weight | None


def read_config(location: Location) -> Config:
    """The checkpoint's config."""
    if not os.path.lexists(location.config):
        fix = "Put the model's config.json beside its weights."
        raise DFlashError(location.folder, f"it has no {location.config.name}", fix)
    return Config(location.config, read_json(location.config))


def open_checkpoint(
    source: StrPath | Location,
    *,
    revision: str | None = None,
    mask_token_id: int | None = None,
    target_layers: Sequence[int] | None = None,
    target: TargetFacts | None = None,
) -> Checkpoint:
    """Read the config and check the inventory against it. No weights are loaded yet."""
    location = source if isinstance(source, Location) else resolve_checkpoint(source, revision)
    config = draft_view(read_config(location))
    schema_of(config)  # A refusal by name says more than a complaint about tensors would.
    weights = by_role(read_weights(location))
    if not config.flag("has_embed_tokens", True):
        weights.pop("embedding", None)
    neox = config.flag("rope_is_neox_style", True)
    depth = config.integer("num_target_layers", target.layer_count if target else 1)
    if target and depth != target.layer_count:
        warn(f"{config.path}: made for {depth} target layers; the target has {target.layer_count}")

    shapes = {role: weight.shape for role, weight in weights.items()}
    given = Given(shapes, mask_token_id, target_layers)
    if target:
        given = replace(given, vocab_size=target.vocab_size, embedding_scale=target.embedding_scale)
    spec = read_spec(config, given)
    _split_qkv(weights, spec)
    check_inventory(location, weights, tensor_shapes(spec))
    if not neox:
        _to_half_split(weights, spec)
    if "d2t" in weights:
        spec = _absolute_ids(weights, spec)
    mask = _mask_embedding(location.folder / MASK_FILE, spec)
    if mask:
        spec = replace(spec, own_embedding=True)
    return Checkpoint(location, spec, weights, mask)


def by_role(stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """`stored` under its roles. A tensor with none is an error."""
    weights: dict[str, Weight] = {}
    for name, weight in stored.items():
        if is_derived(name):
            continue
        role = role_of(name)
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
            raise _misshapen(weight, shapes[role])


def _left_over(weight: Weight) -> DFlashError:
    cause = f"tensor {weight.name[:200]} is left over: nothing in the config calls for it"
    return DFlashError(weight.path, cause, "Check that the config belongs to these weights.")


def _misshapen(weight: Weight, shape: Shape) -> DFlashError:
    cause = f"tensor {weight.name} has shape {list(weight.shape[:8])}, not {list(shape)}"
    return DFlashError(weight.path, cause, "Check that the config and flags fit these weights.")


def _split_qkv(weights: dict[str, Weight], spec: DraftSpec) -> None:
    queries, keys = spec.head_count * spec.head_size, spec.kv_head_count * spec.head_size
    bounds = (0, queries, queries + keys, queries + 2 * keys)
    for layer in range(len(spec.layers)):
        for suffix, columns in (("", (spec.hidden_size,)), ("_bias", ())):
            fused = weights.pop(f"layers.{layer}.{FUSED_QKV}{suffix}", None)
            if fused is None:
                continue
            if fused.shape != (bounds[-1], *columns):
                raise _misshapen(fused, (bounds[-1], *columns))
            for part, start, stop in zip("qkv", bounds, bounds[1:], strict=False):
                role = f"layers.{layer}.{part}{suffix}"
                if role in weights:
                    raise _left_over(fused)
                weights[role] = fused.take(np.arange(start, stop))


def _to_half_split(weights: dict[str, Weight], spec: DraftSpec) -> None:
    """Interleaved RoPE pairs neighbours; the same rotation pairs halves once evens come first."""
    head = np.arange(spec.head_size)
    for index, layer in enumerate(spec.layers):
        dims = spec.rope_of(layer).dims
        order = np.concatenate([head[:dims:2], head[1:dims:2], head[dims:]])
        for role in {f"layers.{index}.{name}" for name in _ROTATED} & weights.keys():
            weights[role] = weights[role].by_head(order)


def _absolute_ids(weights: dict[str, Weight], spec: DraftSpec) -> DraftSpec:
    """Checkpoints store each head row's offset from its own index."""
    table = weights.pop("d2t")
    offsets = table.array()
    if len(offsets) == spec.vocab_size and not offsets.any():
        return replace(spec, draft_vocab_size=None)
    ids = offsets.astype(np.int64) + np.arange(len(offsets))
    if ids.min() < 0 or ids.max() >= spec.vocab_size or len(np.unique(ids)) < len(ids):
        cause = f"d2t does not map to distinct ids below {spec.vocab_size}"
        raise DFlashError(table.path, cause, "It must hold offsets: id = row + d2t[row].")
    if not spec.own_head:
        cause = f"there is a d2t but no {name_of('head')} for it to map"
        raise DFlashError(table.path, cause, "Check that all of the weights are there.")
    weights["d2t"] = Weight.held(table.path, table.name, ids)
    return spec


def _mask_embedding(path: Path, spec: DraftSpec) -> Weight | None:
    if not os.path.lexists(path):
        return None
    content = load_pickle(path)
    row = pickled_weight(path, "embedding", content.get("embedding"))
    if row.shape != (spec.hidden_size,) or row.is_integer:
        raise _misshapen(row, (spec.hidden_size,))
    stated = content.get("mask_token_id")
    if not isinstance(stated, int) or stated != spec.mask_token_id:
        cause = f"it is for mask token {str(stated)[:40]}, but the draft's is {spec.mask_token_id}"
        raise DFlashError(path, cause, "Check that it belongs to this draft.")
    return row
