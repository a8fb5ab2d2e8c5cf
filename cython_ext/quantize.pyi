import numpy as np
from numpy.typing import NDArray

def recode(
    rows: NDArray[np.uint8], source: int, wanted: int, width: int, limit: float
) -> NDArray[np.uint8]:
    """Rows of `width` values in ggml type `source`, as type `wanted`; untouched if they agree.

    Raises `OverflowError(magnitude)` at a row with a NaN or a value beyond `limit`, and
    `ValueError` for types and widths that ggml cannot handle.
    """
