"""llama.cpp's DFlash pull request before its rework. Read only."""

from ...gguf.header import Header
from .base import Dialect
from .names import SHARED


class LlamaCppEarly(Dialect):
    """Mainline's architecture name with other keys."""

    name = "llama.cpp-early"
    architectures = ("dflash",)
    names = SHARED | {"fc": "fc.weight", "feature_norm": "hidden_norm.weight"}
    block_size_key = ".block_size"
    mask_key = ".mask_token_id"
    layer_ids_key = ".target_layer_ids"
    layer_id_offset = 1
    writable = False

    def matches(self, header: Header) -> bool:
        """Both signs are needed: forks have the same key with ids that count otherwise."""
        return (
            super().matches(header)
            and "dflash.target_layer_ids" in header.entries
            and self.names["feature_norm"] in header.tensors
        )
