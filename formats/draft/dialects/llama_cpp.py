"""Mainline llama.cpp."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ... import limits
from ...gguf.faults import Defect
from ...gguf.header import Header, TensorInfo
from ...gguf.keys import KeyReader
from ...gguf.tokenizer_keys import MASK
from ..spec import DraftSpec
from .base import Dialect
from .names import SHARED
from .per_layer import CAUSAL

# Poolside's fork marks a Laguna draft with this key, and stacks its capture norms in one tensor.
_DECODER = ".decoder_arch"
_STACKED_NORMS = "enc.aux_norm.weight"


class LlamaCpp(Dialect):
    """Counts layer inputs, and keeps the mask id in the tokenizer."""

    name = "llama.cpp"
    architectures = ("dflash",)
    names = SHARED | {"fc": "fc.weight", "feature_norm": "enc.output_norm.weight"}
    block_size_key = ".block_size"
    mask_key = MASK
    layer_ids_key = ".target_layers"
    layer_id_offset = 1
    trusts_causal_flag = True
    scaled_roles = frozenset(
        {"fc", "head", "q", "k", "v", "o", "gate", "up", "down"}
        | {"lattice.token", "lattice.hidden", "lattice.context"}
    )

    def matches(self, header: Header) -> bool:
        """Forks reuse the architecture's name, so a second sign is needed."""
        signs = (
            "dflash.target_layers" in header.entries,
            self.names["feature_norm"] in header.tensors,
        )
        return super().matches(header) and any(signs)

    def find_roles(self, keys: KeyReader) -> dict[str, TensorInfo]:
        """Each row of the stacked norms is a tensor of its own."""
        found = super().find_roles(keys)
        stack = keys.header.tensors.get(_STACKED_NORMS)
        if stack and 0 < (count := math.prod(stack.shape[:-1])) <= limits.LAYERS:
            row = replace(stack, shape=stack.shape[-1:], nbytes=stack.nbytes // count)
            for i in range(count):
                found[f"capture_norm.{i}"] = replace(row, offset=row.offset + i * row.nbytes)
        return found

    def read(self, keys: KeyReader, tensors: Mapping[str, TensorInfo]) -> DraftSpec:
        """Poolside's Laguna is causal without a flag."""
        spec = super().read(keys, tensors)
        decoder = keys.text(_DECODER)
        if decoder == "laguna" and CAUSAL not in keys:
            return replace(spec, layers=tuple(replace(x, causal=True) for x in spec.layers))
        if decoder not in (None, "laguna", "qwen3"):
            keys.fault(Defect.UNSUPPORTED, f"a {decoder!r:.40} backbone")
        return spec
