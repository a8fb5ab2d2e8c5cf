"""What an install without the runtime quantises with: fewer types, and the same bytes."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ..formats.gguf.weights import Rows

# The values of `--type` that it can write.
TYPES = ("f32", "f16", "bf16", "q8_0")
_BLOCK = gguf.GGML_QUANT_SIZES[Type.Q8_0][0]


def recode(
    rows: Rows, source: int, wanted: int, width: int, limit: float, scale: float = 1
) -> Rows:
    """As `cython_ext.quantize.recode`."""
    with np.errstate(all="ignore"):
        try:
            values = gguf.dequantize(rows, Type(source)) * np.float32(scale)
        except NotImplementedError:
            raise ValueError(f"gguf cannot read type {source}") from None
        peak = float(np.abs(values).max())
        if not peak <= np.float32(limit):
            raise OverflowError(peak)
        if source == wanted and scale == 1:
            return rows
        if wanted == Type.Q8_0:
            values = _without_vanishing_blocks(values)
        packed: Rows = gguf.quantize(values, Type(wanted)).view(np.uint8)
    return packed


def _without_vanishing_blocks(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """The inverse of their scale would overflow, and f16 stores that scale as 0 anyway."""
    blocks = values.reshape(-1, _BLOCK)
    scales = np.abs(blocks).max(axis=1) / np.float32(127)
    blocks[scales.astype(np.float64) <= 1e-38] = 0
    return blocks.reshape(values.shape)
