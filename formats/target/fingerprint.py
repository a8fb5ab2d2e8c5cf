"""A target's fingerprint, which still matches after the target is quantised.

It reads `LAYOUT:SIGNS`: a hash of the sizes and the token list, then the signs of a few embedding
values. Quantising flips few of those signs; another model, or a rotated basis, flips half.
"""

import hashlib

import numpy as np

from ..gguf.entries import Array
from ..gguf.header import TensorInfo
from ..gguf.weights import Weight, can_decode

_ROWS, _COLUMNS = 16, 32
# Of 512 signs. Unrelated models agree on 50% with a deviation of 2.2%, 2-bit quants on about 80%.
_LEAST_AGREEMENT = 0.65


def layout_hash(architecture: str, hidden_size: int, layer_count: int, tokens: Array) -> str:
    """The part that the header alone decides."""
    sizes = f"{architecture!a} {hidden_size} {layer_count} ".encode()
    return hashlib.sha256(sizes + tokens.raw).hexdigest()[:32]


def embedding_signs(embedding: TensorInfo) -> str:
    """The part read from the weights; empty where they say nothing."""
    if not can_decode(embedding.type):
        return ""
    table = Weight.stored(embedding)
    # The upper rows are often padding.
    rows = [embedding.shape[0] * (i + 1) // (2 * _ROWS) for i in range(_ROWS)]
    with np.errstate(all="ignore"):
        sample = np.concatenate([table.array(row, row + 1)[0, :_COLUMNS] for row in rows])
        return np.packbits(sample > 0).tobytes().hex() if sample.any() else ""


def signs_differ(recorded: str, seen: str) -> bool:
    """Whether two samples come from unrelated embeddings. False where either is unusable."""
    if not seen or len(recorded) != len(seen) or not set(recorded) <= set("0123456789abcdef"):
        return False
    flipped = (int(recorded, 16) ^ int(seen, 16)).bit_count()
    return 1 - flipped / (4 * len(seen)) < _LEAST_AGREEMENT
