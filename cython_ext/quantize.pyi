import numpy as np
from numpy.typing import NDArray

def recode(
    rows: NDArray[np.uint8], source: int, wanted: int, width: int, limit: float, scale: float = 1
) -> NDArray[np.uint8]:
    """Rows of `width` values in ggml type `source`, times `scale`, as type `wanted`.

    Raises `OverflowError(magnitude)` at a row with a NaN or a value beyond `limit`, and
    `ValueError` for types and widths that ggml cannot handle.
    """
