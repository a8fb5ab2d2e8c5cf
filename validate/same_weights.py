"""How far weights may differ for no other reason than the types that they are stored in."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from ..formats.gguf.tensor_types import BLOCKS, TensorType
from ..formats.gguf.weights import Weight

_FLOAT_ERRORS: dict[TensorType, float] = {Type.F32: 1e-6, Type.F16: 1e-3, Type.BF16: 4e-3}
# Four-bit quantisation moves a row by about a tenth of its length.
_MOST_MOVED = 0.25
# Unused rows are close to zero, and quantise to noise.
_NOISE = 2.5e-4


def allowed_error(kind: TensorType) -> float:
    """The relative RMS error that `kind` explains: about three times that on normal weights."""
    if kind in _FLOAT_ERRORS:
        return _FLOAT_ERRORS[kind]
    block, size = BLOCKS[kind]
    # Each bit halves the error. Unrelated weights of equal size give 1.41.
    return float(min(0.9, 6.5 * 2 ** (-8 * size / block)))


def is_copy(own: Weight, theirs: Weight) -> bool:
    """Whether every row of two tables is the same, but for quantisation."""
    if own.shape[1:] != theirs.shape[1:] or own.shape[0] > theirs.shape[0]:
        return False
    # Either may have been through bfloat16 on its way to a finer type.
    allowed = min(sum(map(allowed_error, (own.type, theirs.type, Type.BF16))), _MOST_MOVED)
    for start, stop in own.pieces():
        ours, others = own.array(start, stop), theirs.array(start, stop)
        moved, length = np.linalg.norm([ours - others, ours], axis=2)
        if not np.all(moved <= np.maximum(allowed * length, _NOISE)):
            return False
    return True
