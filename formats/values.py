"""Reading a GGUF tensor's values."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import dequantize
from numpy.typing import NDArray

from .errors import DFlashError
from .header import DOWNLOAD_AGAIN, TensorInfo

_PLAIN = {Type.I8: "i1", Type.I16: "<i2", Type.I32: "<i4", Type.I64: "<i8", Type.F64: "<f8"}
_CHUNK_VALUES = 1 << 20


def row_count(tensor: TensorInfo) -> int:
    """How many rows `tensor` has, all its leading dimensions taken together."""
    return math.prod(tensor.shape[:-1])


def read_bytes(tensor: TensorInfo, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
    """The stored bytes of rows `start` to `stop`, one row of bytes for each."""
    rows = row_count(tensor)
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


def can_decode(kind: Type) -> bool:
    """Whether values of type `kind` can be read here."""
    return kind not in (Type.Q8_1, Type.Q8_K, Type.Q1_0)


def read_rows(tensor: TensorInfo, start: int = 0, stop: int | None = None) -> NDArray[Any]:
    """Rows `start` to `stop`: float32, unless the tensor holds integers or doubles."""
    if not can_decode(tensor.type):
        cause = f"{tensor.name} is {tensor.type.name}, which cannot be decoded here"
        raise DFlashError(tensor.path, cause, "Use a file in another type.")
    data = read_bytes(tensor, start, stop)
    if tensor.type in _PLAIN:
        return data.view(_PLAIN[tensor.type])
    # A damaged scale gives NaN, which is for the caller to find.
    with np.errstate(all="ignore"):
        return dequantize(data, tensor.type)


def read_values(tensor: TensorInfo) -> NDArray[Any]:
    """The whole tensor, in its shape."""
    return read_rows(tensor).reshape(tensor.shape)


def row_chunks(tensor: TensorInfo) -> Iterator[tuple[int, NDArray[Any]]]:
    """The tensor a few megabytes at a time, each piece with the index of its first row."""
    if tensor.nbytes:
        step = max(1, _CHUNK_VALUES // tensor.shape[-1])
        for start in range(0, row_count(tensor), step):
            yield start, read_rows(tensor, start, start + step)
