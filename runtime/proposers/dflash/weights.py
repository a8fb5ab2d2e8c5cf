"""Putting a draft's tensors, and those it borrows from its target, where its graph reads them."""

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ....cython_ext import tensors
from ....cython_ext.compute import Compute
from ....cython_ext.context import Context
from ....formats.draft.file import DraftFile
from ....formats.draft.spec import DraftSpec
from ....formats.gguf.weights import Weight
from ....formats.target.file import TargetFile
from ....formats.target.rotation import Rotation
from .rope import frequency_divisors

Tensors = dict[str, tensors.Tensor]


def load_weights(
    compute: Compute, draft: DraftFile, target: TargetFile, target_context: Context | None
) -> Tensors:
    """The draft's tensors by role. Without a `target_context`, the target's file is mapped."""
    embedding, head = target_context.io_tensors() if target_context else (None, None)
    lent = {"embedding": embedding, "head": head}
    sources = {"embedding": target.embedding, "head": target.head} | draft.tensors
    loaded: Tensors = {}
    for role, info in sources.items():
        borrowed = role not in draft.tensors
        if role == "d2t":
            ids = Weight.stored(info).array().astype(np.int32).ravel()
            loaded[role] = tensors.weights(compute, Type.I32, ids.shape, ids)
        # libllama's copy of a padded table would let the draft guess ids that no token has.
        elif borrowed and (table := lent[role]) and info.shape == target.tensors[info.name].shape:
            loaded[role] = table
        else:
            loaded[role] = tensors.load(compute, info, on_host=role == "embedding")
        if info.scale:
            loaded[f"{role}_scale"] = tensors.load(compute, info.scale)
        if borrowed and (rotation := target.rotations.get(role)):
            loaded[f"{role}_signs"] = _constant(compute, np.array(rotation.signs, np.float32))
            loaded[f"{role}_hadamard"] = _constant(compute, _hadamard(rotation))
    return loaded


def rope_tables(compute: Compute, spec: DraftSpec, weights: Tensors) -> Tensors:
    """Each layer's frequency divisors, under the names that the graph asks for."""
    tables = {}
    for index, layer in enumerate(spec.layers):
        divisors = frequency_divisors(spec.rope_of(layer))
        if spec.rope_factors:
            divisors *= np.frombuffer(weights["rope_factors"].read(), np.float32, len(divisors))
        tables[f"rope.{index}"] = _constant(compute, divisors)
    return tables


def _hadamard(rotation: Rotation) -> NDArray[np.float32]:
    """Sylvester's matrix, normalised, which is its own inverse."""
    index = np.arange(rotation.block_size)
    odd = np.bitwise_count(index[:, None] & index) % 2
    return np.asarray(np.where(odd, -1, 1) / np.sqrt(rotation.block_size), np.float32)


def _constant(compute: Compute, values: NDArray[np.float32]) -> tensors.Tensor:
    return tensors.weights(compute, Type.F32, values.shape, values)
