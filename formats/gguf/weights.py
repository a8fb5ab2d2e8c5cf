"""`Weight`: a stored tensor that is read a few rows at a time, never whole."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ..errors import DFlashError
from .header import TensorInfo
from .tensor_types import BLOCKS, NewerType, Shape, TensorType
from .values import read_bytes

Rows = NDArray[np.uint8]

F16_MAX = 65504.0
_PIECE_VALUES = 1 << 20
_INTEGERS: dict[TensorType, str] = {
    Type.I8: "i1",
    Type.I16: "<i2",
    Type.I32: "<i4",
    Type.I64: "<i8",
}


def row_bytes(kind: TensorType, width: int) -> int:
    """The size of `width` values of type `kind`."""
    block, size = BLOCKS[kind]
    return width // block * size


def can_decode(kind: TensorType) -> bool:
    """Whether `Weight.array` can unpack type `kind`."""
    return kind not in (Type.Q8_1, Type.Q8_K, Type.Q1_0, Type.F64, *NewerType)


@dataclass(frozen=True)
class Weight:
    """`read(start, stop)` gives the bytes of that range of the first axis, one row each."""

    path: Path
    name: str
    shape: Shape
    type: TensorType
    read: Callable[[int, int], Rows]
    # What the stored values are multiplied by.
    scale: float = 1.0

    @classmethod
    def stored(cls, info: TensorInfo) -> "Weight":
        """A tensor in a file. It is read, not mapped: a file that shrinks must not kill us."""
        by_first_axis = replace(info, shape=(*info.shape[:1], math.prod(info.shape[1:])))
        scale = read_bytes(info.scale).view("<f4").item() if info.scale else 1.0
        read = partial(read_bytes, by_first_axis)
        return cls(info.path, info.name, info.shape, info.type, read, scale)

    @classmethod
    def held(cls, path: Path, name: str, values: NDArray[np.float32 | np.int64]) -> "Weight":
        """A tensor in memory, made from `path`."""
        rows = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        kind = Type.F32 if values.dtype == np.float32 else Type.I64
        return cls(path, name, values.shape, kind, lambda start, stop: rows[start:stop])

    @property
    def width(self) -> int:
        """Values in a row."""
        return math.prod(self.shape[1:])

    @property
    def is_integer(self) -> bool:
        """Whether it holds ids or packed data instead of weights."""
        return self.type in _INTEGERS

    def pieces(self) -> Iterator[tuple[int, int]]:
        """Row ranges of about a million values that cover the tensor."""
        step = max(1, _PIECE_VALUES // self.width)
        return ((row, min(row + step, self.shape[0])) for row in range(0, self.shape[0], step))

    def array(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32 | np.int64]:
        """Rows as float32, or as int64 if it `is_integer`."""
        rows = self.read(start, self.shape[0] if stop is None else stop)
        shape = (len(rows), *self.shape[1:])
        if self.is_integer:
            return rows.view(_INTEGERS[self.type]).astype(np.int64).reshape(shape)
        if isinstance(self.type, NewerType) or not can_decode(self.type):
            cause = f"tensor {self.name} has type {self.type.name}, which cannot be unpacked"
            raise DFlashError(self.path, cause, "Use a file of a more common type.")
        values: NDArray[np.float32] = gguf.dequantize(rows, self.type).reshape(shape)
        return values if self.scale == 1 else values * np.float32(self.scale)

    def take(self, order: NDArray[np.int64]) -> "Weight":
        """The rows that `order` lists. Neighbours in it should lie close together."""

        def read(start: int, stop: int) -> Rows:
            wanted = order[start:stop]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[wanted - first]

        return replace(self, shape=(len(order), *self.shape[1:]), read=read)

    def by_head(self, order: NDArray[np.int64]) -> "Weight":
        """Each run of `len(order)` rows, one attention head, rearranged by `order`."""
        return self.take((np.arange(0, self.shape[0], len(order))[:, None] + order).ravel())

    def with_row(self, index: int, values: NDArray[np.float32 | np.int64]) -> "Weight":
        """As float32, with one row replaced."""

        def read(start: int, stop: int) -> Rows:
            rows = self.array(start, stop).astype(np.float32)
            if start <= index < stop:
                rows[index - start] = values
            return rows.view(np.uint8)

        return replace(self, type=Type.F32, read=read, scale=1.0)
