"""Reading a stored tensor's bytes."""

import math

import numpy as np
from numpy.typing import NDArray

from ..errors import DFlashError
from .header import DOWNLOAD_AGAIN, TensorInfo


def read_bytes(tensor: TensorInfo, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
    """The stored bytes of rows `start` to `stop`, all leading dimensions counting as rows."""
    rows = math.prod(tensor.shape[:-1])
    stop = rows if stop is None else min(stop, rows)
    data = np.empty((stop - start, tensor.nbytes // max(rows, 1)), np.uint8)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + start * data.shape[1])
            got = file.readinto(data.reshape(-1).data)
    except OSError as error:
        raise DFlashError(tensor.path, error.strerror or str(error), "Check the file.") from error
    if got != data.size:
        raise DFlashError(tensor.path, f"the file is cut off in {tensor.name}", DOWNLOAD_AGAIN)
    return data
