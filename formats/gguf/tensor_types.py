"""The tensor types of the pinned ggml, which is newer than the `gguf` package."""

from enum import IntEnum

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


class NewerType(IntEnum):
    """Those that `gguf` lacks."""

    Q2_0 = 42
    F8_E4M3 = 43


TensorType = GGMLQuantizationType | NewerType

# The values and the bytes in one block.
BLOCKS: dict[TensorType, tuple[int, int]] = {NewerType.Q2_0: (64, 18), NewerType.F8_E4M3: (1, 1)}
BLOCKS.update(GGML_QUANT_SIZES.items())
BY_ID = {int(kind): kind for kind in BLOCKS}

Shape = tuple[int, ...]
