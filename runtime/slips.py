"""The ways in which a draft is known to get converted wrongly, each undone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..cython_ext import tensors
from ..cython_ext.compute import Compute
from ..formats.draft_file import DraftFile
from ..formats.spec import DraftSpec
from ..formats.target_file import TargetFile
from ..formats.values import read_bytes
from .draft_weights import Tensors

_ROPE_BASES = (1e4, 1e5, 5e5, 1e6, 1e7)


@dataclass(frozen=True)
class Variant:
    """A draft with one setting changed. Of each `family` only the best is worth naming."""

    family: str
    setting: str
    spec: DraftSpec
    # The new order of the rotated values in each head of Q and K, and whether their norms follow.
    head_order: tuple[int, ...] = ()
    moves_norms: bool = True
    scrambled: bool = False


def slips(spec: DraftSpec, target: TargetFile) -> Iterator[Variant]:
    """Every variant that may be what the draft was trained as."""
    yield from _layer_slips(spec, target.layer_count)
    for base in _ROPE_BASES:
        if not math.isclose(base, spec.rope.theta):
            rope = replace(spec.rope, theta=base)
            yield Variant("base", f"RoPE base {base:,.0f}", replace(spec, rope=rope))
    yield from _layout_slips(spec)
    for scale in sorted({1.0, math.sqrt(spec.hidden_size)}):
        if not math.isclose(scale, spec.embedding_scale, rel_tol=0.01):
            changed = replace(spec, embedding_scale=scale)
            yield Variant("scale", f"embedding scale {scale:.4g}", changed)


def reordered_heads(compute: Compute, draft: DraftFile, variant: Variant) -> Tensors:
    """The tensors that `variant` has in place of the file's."""
    if not variant.head_order:
        return {}
    size = draft.spec.head_size
    order = [*variant.head_order, *range(len(variant.head_order), size)]
    roles = ["q", "k", "q_bias", "k_bias", *(["q_norm", "k_norm"] if variant.moves_norms else [])]
    moved = {}
    for role, info in draft.tensors.items():
        if role.rpartition(".")[2] in roles:
            # Whole rows move, so quantised ones need no decoding.
            heads: NDArray[np.uint8] = read_bytes(info).reshape(info.shape[0] // size, size, -1)
            data = np.ascontiguousarray(heads[:, order])
            moved[role] = tensors.weights(compute, info.type, info.shape, data)
    return moved


def _layer_slips(spec: DraftSpec, depth: int) -> Iterator[Variant]:
    ids = spec.target_layer_ids
    lists = {
        tuple(i + 1 for i in ids): "each one higher",
        tuple(i - 1 for i in ids): "each one lower",
        ids[1:] + ids[:1]: "rotated",
        ids[-1:] + ids[:-1]: "rotated",
        ids[::-1]: "reversed",
    }
    for layers, change in lists.items():
        if layers != ids and all(0 <= layer < depth for layer in layers):
            setting = f"captured layers {','.join(map(str, layers))} ({change})"
            yield Variant("layers", setting, replace(spec, target_layer_ids=layers))


def _layout_slips(spec: DraftSpec) -> Iterator[Variant]:
    dims = spec.rope.dims
    split = (*range(0, dims, 2), *range(1, dims, 2))
    joined = tuple(map(split.index, range(dims)))
    yield Variant("layout", "RoPE on interleaved pairs", spec, split)
    yield Variant("layout", "RoPE with Llama's Q/K permutation undone", spec, split, False)
    yield Variant("layout", "RoPE with the halves of Q and K interleaved", spec, joined)
