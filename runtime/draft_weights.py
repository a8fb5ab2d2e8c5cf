"""Putting a draft's tensors, and those it borrows from its target, where its graph reads them."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from ..cython_ext import tensors
from ..cython_ext.compute import Compute
from ..cython_ext.context import Context
from ..formats.draft_file import DraftFile
from ..formats.spec import DraftSpec
from ..formats.target_file import TargetFile
from ..formats.weights import Weight
from .rope import frequency_divisors

Tensors = dict[str, tensors.Tensor]


def load_weights(
    compute: Compute, draft: DraftFile, target: TargetFile, lender: Context | None
) -> Tensors:
    """The draft's tensors by role. Without a running `lender`, the target's file is mapped."""
    embedding, head = lender.io_tensors() if lender else (None, None)
    loaded = {
        role: tensors.load(compute, info, on_host=role == "embedding")
        for role, info in draft.tensors.items()
        if role != "d2t"
    }
    if "embedding" not in loaded:
        loaded["embedding"] = embedding or tensors.load(compute, target.embedding, on_host=True)
    if "head" not in loaded:
        loaded["head"] = head or tensors.load(compute, target.head)
    if info := draft.tensors.get("d2t"):
        ids = Weight.stored(info).array().astype(np.int32).ravel()
        loaded["d2t"] = tensors.weights(compute, Type.I32, ids.shape, ids)
    return loaded


def rope_tables(compute: Compute, spec: DraftSpec) -> Tensors:
    """Each layer's frequency divisors, under the names that the graph asks for."""
    tables = {}
    for index, layer in enumerate(spec.layers):
        divisors = frequency_divisors(spec.rope_of(layer))
        tables[f"rope.{index}"] = tensors.weights(compute, Type.F32, divisors.shape, divisors)
    return tables
