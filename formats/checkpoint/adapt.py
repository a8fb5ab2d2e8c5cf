"""Bringing a checkpoint's tensors into the one form that GGUF files and graphs have."""

from dataclasses import replace

import numpy as np

from ..draft.spec import DraftSpec, Lattice
from ..errors import DFlashError
from ..gguf.tensor_types import Shape
from ..gguf.weights import Weight
from .config import Config
from .schemas.backbone import layer_kinds
from .schemas.names import FUSED_QKV, RELATIVE_SLOT_BIAS, SAME_SLOT_BIAS, name_of
from .schemas.rope import frequency_factors, rope_section

Weights = dict[str, Weight]


def misshapen(weight: Weight, shape: Shape) -> DFlashError:
    """The error for a tensor that should have `shape`."""
    cause = f"tensor {weight.name} has shape {list(weight.shape[:8])}, not {list(shape)}"
    return DFlashError(weight.path, cause, "Check that the config and flags fit these weights.")


def adapt_inventory(weights: Weights, spec: DraftSpec, config: Config) -> None:
    """Split, make and drop tensors, so that those of a sound checkpoint are the ones of `spec`."""
    _split_qkv(weights, spec)
    if spec.rope_factors:
        weights["rope_factors"] = _rope_factors(spec, config)
    if spec.lattice:
        _adapt_lattice(weights, spec.lattice, spec.block_size)
    if not spec.markov:
        # It rates guesses and changes none, and no engine runs it without a Markov head.
        weights.pop("confidence", None)
        weights.pop("confidence_bias", None)
    elif "confidence" in weights and not config.flag("confidence_head_bias", True):
        weights["confidence_bias"] = Weight.held(config.path, "bias", np.zeros(1, np.float32))


def add_one_to_norms(weights: Weights) -> None:
    """For norms that multiply by one plus their weight."""
    for role, weight in weights.items():
        if "_norm" in role and not role.startswith("lattice."):
            values = weight.array().astype(np.float32) + np.float32(1)
            weights[role] = Weight.held(weight.path, weight.name, values)


def absolute_ids(weights: Weights, spec: DraftSpec) -> DraftSpec:
    """Checkpoints store in `d2t` each head row's offset from its own index."""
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


def _split_qkv(weights: Weights, spec: DraftSpec) -> None:
    queries, keys = spec.head_count * spec.head_size, spec.kv_head_count * spec.head_size
    bounds = (0, queries, queries + keys, queries + 2 * keys)
    for layer in range(len(spec.layers)):
        for suffix, columns in (("", (spec.hidden_size,)), ("_bias", ())):
            whole, *parts = (f"layers.{layer}.{part}{suffix}" for part in (FUSED_QKV, *"qkv"))
            if whole not in weights or any(part in weights for part in parts):
                continue
            fused = weights.pop(whole)
            if fused.shape != (bounds[-1], *columns):
                raise misshapen(fused, (bounds[-1], *columns))
            for part, start, stop in zip(parts, bounds, bounds[1:], strict=False):
                weights[part] = fused.take(np.arange(start, stop))


def _rope_factors(spec: DraftSpec, config: Config) -> Weight:
    first, *others = (
        frequency_factors(config, rope_section(config, kind), spec.rope, spec.head_size)
        for kind in layer_kinds(spec.layers)
    )
    if not all(np.array_equal(first, other) for other in others):
        raise config.unsupported("llama3 or proportional RoPE in only one type of layer")
    return Weight.held(config.path, "rope_factors", first)


def _adapt_lattice(weights: Weights, lattice: Lattice, block_size: int) -> None:
    for role, rows in (("lattice.slots", block_size - 1), ("lattice.ranks", lattice.top_k)):
        # Stored with axes of length 1, to broadcast.
        if table := weights.get(role):
            if np.prod(table.shape) != rows * lattice.hidden_size:
                raise misshapen(table, (rows, lattice.hidden_size))
            weights[role] = Weight.held(table.path, table.name, table.array().reshape(rows, -1))
    if not {RELATIVE_SLOT_BIAS, SAME_SLOT_BIAS} <= weights.keys():
        return
    relative, same = weights.pop(RELATIVE_SLOT_BIAS), weights.pop(SAME_SLOT_BIAS)
    heads = lattice.head_count
    for weight, shape in ((relative, (heads, 2 * block_size - 1)), (same, (heads,))):
        if weight.shape != shape:
            raise misshapen(weight, shape)
    slots = np.arange(block_size - 1).repeat(lattice.top_k)
    ahead = slots[:, None] - slots
    bias = relative.array()[:, ahead + block_size - 1] + same.array()[:, None, None] * (ahead == 0)
    weights["lattice.attention"] = Weight.held(relative.path, relative.name, bias.astype("f4"))
