"""The bytes of a GGUF file. gguf's own writer is slow on token lists and needs whole tensors."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUF_DEFAULT_ALIGNMENT, GGUF_VERSION, Keys

from .entries import Entry, encode_scalar
from .header import Header, scale_name
from .keys import STRING, U32
from .tensor_types import TensorType
from .weights import Rows, Weight, row_bytes


@dataclass(frozen=True)
class Planned:
    """A tensor to write: `weight`, under `name`, as `type`."""

    name: str
    weight: Weight
    type: TensorType

    @property
    def nbytes(self) -> int:
        """Its size in the file, without padding."""
        return row_bytes(self.type, math.prod(self.weight.shape))


def with_scale_beside(name: str, weight: Weight) -> list[Planned]:
    """A matrix's own bytes, and its scale as a tensor of one value."""
    scale = Weight.held(weight.path, weight.name, np.array([weight.scale], np.float32))
    return [
        Planned(name, replace(weight, scale=1.0), weight.type),
        Planned(scale_name(name), scale, scale.type),
    ]


def general_entries(file_type: int | None, source: Header | None = None) -> dict[str, Entry]:
    """How a file is quantised, over the licence, credits and such of the GGUF it comes from."""
    entries = {
        key: entry
        for key, entry in (source.entries if source else {}).items()
        if key.startswith("general.") and key != Keys.General.ALIGNMENT
    }
    entries[Keys.General.QUANTIZATION_VERSION] = Entry(U32, GGML_QUANT_VERSION)
    if file_type is not None:
        entries[Keys.General.FILE_TYPE] = Entry(U32, int(file_type))
    return entries


def write_gguf(
    file: BinaryIO, entries: Mapping[str, Entry], tensors: Sequence[Planned], pieces: Iterable[Rows]
) -> Iterator[int]:
    """Write the header, then `pieces`: each tensor's bytes in turn. Yields the size of each."""
    header = [b"GGUF", struct.pack("<IQQ", GGUF_VERSION, len(tensors), len(entries))]
    header += [entry.encode(key) for key, entry in entries.items()]
    offset = 0
    for tensor in tensors:
        sizes = tensor.weight.shape[::-1]
        layout = struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, tensor.type, offset)
        header += [encode_scalar(STRING, tensor.name), layout]
        offset += tensor.nbytes + len(_padding(tensor.nbytes))
    file.writelines([*header, _padding(sum(map(len, header)))])
    remaining = iter(pieces)
    for tensor in tensors:
        left = tensor.nbytes
        while left:
            piece = next(remaining)
            left -= file.write(piece.data)
            yield piece.nbytes
        file.write(_padding(tensor.nbytes))


def _padding(size: int) -> bytes:
    return bytes(-size % GGUF_DEFAULT_ALIGNMENT)
