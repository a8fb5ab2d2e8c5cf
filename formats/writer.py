"""The bytes of a GGUF file. gguf's own writer is slow on token lists and needs whole tensors."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from gguf import GGML_QUANT_VERSION, GGUF_DEFAULT_ALIGNMENT, GGUF_VERSION, Keys
from gguf import GGMLQuantizationType as Type

from .entries import Entry, encode_scalar
from .header import Header
from .keys import STRING, U32
from .weights import Rows, Weight, row_bytes


@dataclass(frozen=True)
class Planned:
    """A tensor to write: `weight`, under `name`, as `type`."""

    name: str
    weight: Weight
    type: Type

    @property
    def nbytes(self) -> int:
        """Its size in the file, without padding."""
        return row_bytes(self.type, math.prod(self.weight.shape))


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
