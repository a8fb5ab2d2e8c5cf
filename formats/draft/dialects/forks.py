"""The keys that ik, buun and lucebox have in common."""

from collections.abc import Mapping

from ...gguf.faults import Defect
from ...gguf.header import TensorInfo
from ...gguf.keys import U32, KeyReader, KeyWriter
from ..spec import DraftSpec
from .base import Dialect

FEATURE_WIDTH = ".dflash.n_target_features"
CAPTURE_COUNT = ".dflash.n_target_layers"


class Fork(Dialect):
    """Counts layer outputs, and repeats their number and their total width."""

    block_size_key = ".dflash.block_size"
    mask_key = ".dflash.mask_token_id"
    layer_ids_key = ".dflash.target_layer_ids"
    layer_id_offset = 0

    def write(self, keys: KeyWriter, spec: DraftSpec) -> None:
        """Each fork wants one of the two counts, and lucebox loads the others' files."""
        super().write(keys, spec)
        keys.put(FEATURE_WIDTH, U32, spec.feature_size)
        keys.put(CAPTURE_COUNT, U32, len(spec.target_layer_ids))

    def read(self, keys: KeyReader, tensors: Mapping[str, TensorInfo]) -> DraftSpec:
        """The two counts must agree with the list of layers."""
        spec = super().read(keys, tensors)
        captures = len(spec.target_layer_ids)
        for key, expected in ((FEATURE_WIDTH, spec.feature_size), (CAPTURE_COUNT, captures)):
            if (stated := keys.count(key)) and spec.feature_size and stated != expected:
                keys.fault(
                    Defect.FEATURE_WIDTH,
                    f"{keys.full(key)} is {stated}, "
                    f"and {captures} captured layers of width {spec.hidden_size} give {expected}",
                )
        return spec
