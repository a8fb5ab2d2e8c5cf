"""Mainline llama.cpp."""

from types import MappingProxyType

from ..header import Header
from ..tokenizer_keys import MASK
from .base import Dialect
from .names import SHARED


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
    unsupported = MappingProxyType(
        {
            r"blk\.\d+\.post_(attention|ffw)_norm\.weight": "norms after each sublayer",
            r"blk\.\d+\.layer_output_scale\.weight": "layer output scales",
            r"rope_freqs\.weight": "stored RoPE frequencies",
            r".*\.(input_)?scale": "per-tensor scales",
        }
    )

    def matches(self, header: Header) -> bool:
        """Forks reuse the architecture's name, so a second sign is needed."""
        signs = (
            "dflash.target_layers" in header.entries,
            self.names["feature_norm"] in header.tensors,
        )
        return super().matches(header) and any(signs)
