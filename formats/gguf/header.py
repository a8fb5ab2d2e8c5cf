"""A bounded parser of GGUF headers, for any source of bytes."""

import math
import stat
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from gguf import GGMLQuantizationType as Type

from .. import limits
from ..errors import CheckpointError, DFlashError, StrPath
from ..files import explain_placeholder, user_path
from .entries import LENGTH, STRUCT_CODES, Array, Entry, ValueType, decode_text
from .faults import Defect, Fault
from .tensor_types import BLOCKS, BY_ID, Shape, TensorType

# Returns up to `size` bytes from `offset`.
ReadAt = Callable[[int, int], bytes]

DOWNLOAD_AGAIN = "Download or convert the file again."
_ALIGNMENT_KEY = "general.alignment"


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor lies. `shape` is in PyTorch order; `offset` is from the start of `path`."""

    name: str
    shape: Shape
    type: TensorType
    path: Path
    offset: int
    nbytes: int
    # The one value that all of its own are to be multiplied by, as NVFP4 and FP8 matrices have.
    scale: "TensorInfo | None" = None


def scale_name(matrix: str) -> str:
    """The name of a matrix's scale."""
    return matrix.removesuffix(".weight") + ".scale"


def with_scale(matrix: TensorInfo, tensors: Mapping[str, TensorInfo]) -> TensorInfo:
    """`matrix` with its companion among `tensors`, if it has one."""
    scale = tensors.get(scale_name(matrix.name))
    is_number = scale and scale.type == Type.F32 and math.prod(scale.shape) == 1
    return replace(matrix, scale=scale) if is_number else matrix


@dataclass(frozen=True, eq=False)
class Header:
    """Everything in a GGUF file but the weights."""

    path: Path
    file_size: int
    entries: dict[str, Entry]
    tensors: dict[str, TensorInfo]
    # Tensors in a type that ggml does not know, such as a fork's own quants: name to type id.
    foreign_tensors: dict[str, int]
    alignment: int
    data_offset: int
    # False where the header came over the network and `path` is only a name.
    local: bool = True

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The entries' values without their types."""
        return {key: entry.value for key, entry in self.entries.items()}

    def layout_faults(self) -> Iterator[Fault]:
        """Tensors that lie past the file's end, over each other, or not where ggml expects."""
        needed = max((t.offset + t.nbytes for t in self.tensors.values()), default=0)
        if needed > self.file_size:
            message = f"the file is cut off: it has {self.file_size:,} of {needed:,} bytes"
            yield Fault(Defect.TRUNCATED, message)
        end, previous = self.data_offset, "the header"
        for tensor in sorted(self.tensors.values(), key=lambda t: (t.offset, t.nbytes)):
            where = f"{tensor.name} starts at byte {tensor.offset:,}"
            expected = end + -end % self.alignment
            if tensor.offset < end:
                yield Fault(Defect.OVERLAP, f"{where}, inside {previous}, which ends at {end:,}")
            elif tensor.offset % self.alignment:
                yield Fault(Defect.MISALIGNED, f"{where}, not on a multiple of {self.alignment}")
            elif tensor.offset != expected and not self.foreign_tensors:
                yield Fault(Defect.MISALIGNED, f"{where}, and ggml expects it at {expected:,}")
            end, previous = tensor.offset + tensor.nbytes, tensor.name


def read_header(path: StrPath) -> Header:
    """Parse the header of a local file."""
    path = user_path(path)
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            fix = "Name a .gguf file, or a checkpoint's folder with its config.json."
            raise CheckpointError(path, "this is a folder, not a GGUF file", fix)
        if not stat.S_ISREG(status.st_mode):
            raise DFlashError(path, "this is not a regular file", "Name a .gguf file.")
        with path.open("rb", buffering=0) as file:

            def read_at(offset: int, size: int) -> bytes:
                file.seek(offset)
                return file.read(size)

            return parse_header(read_at, status.st_size, path)
    except FileNotFoundError:
        raise DFlashError(path, "no such file", "Check the path.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise DFlashError(path, cause, "Check the path and its permissions.") from error


def parse_header(read_at: ReadAt, file_size: int, path: Path, *, local: bool = True) -> Header:
    """Parse the header of the `file_size` bytes behind `read_at`."""
    parser = _Parser(read_at, file_size, path, read_ahead=1 << 12 if local else 1 << 20)
    tensor_count, key_count = parser.preamble()
    entries: dict[str, Entry] = {}
    for _ in range(key_count):
        key = parser.text(limits.KEY_BYTES, "a key")
        if not key or key in entries:
            parser.fail(f"the key {key!r} is empty or stands twice")
        entries[key] = parser.entry(key)

    stated = entries.get(_ALIGNMENT_KEY, Entry(ValueType.UINT32, 32))
    alignment = stated.value
    if stated.type != ValueType.UINT32 or not isinstance(alignment, int):
        parser.fail(f"{_ALIGNMENT_KEY} is {stated.type_name}, not UINT32")
    if alignment.bit_count() != 1:
        parser.fail(f"{_ALIGNMENT_KEY} is {alignment}, not a power of two")

    listed = [parser.tensor() for _ in range(tensor_count)]
    data_offset = parser.position + -parser.position % alignment
    tensors: dict[str, TensorInfo] = {}
    foreign: dict[str, int] = {}
    for name, shape, type_id, offset in listed:
        if name in tensors or name in foreign:
            parser.fail(f"the tensor {name} stands twice")
        if type_id not in BY_ID:
            foreign[name] = type_id
            continue
        kind = BY_ID[type_id]
        block, block_bytes = BLOCKS[kind]
        if shape[-1] % block:
            parser.fail(
                f"{name} has rows of {shape[-1]}, and {kind.name} needs multiples of {block}"
            )
        nbytes = math.prod(shape) // block * block_bytes
        tensors[name] = TensorInfo(name, shape, kind, path, data_offset + offset, nbytes)
    return Header(path, file_size, entries, tensors, foreign, alignment, data_offset, local)


def _other_format(path: Path, start: bytes) -> DFlashError:
    """The error for a file that opens with `start` instead of GGUF's magic."""
    if b"GGUF".startswith(start):
        return DFlashError(path, f"the file is {'cut off' if start else 'empty'}", DOWNLOAD_AGAIN)
    if start[8:10] == b'{"' or start.startswith(b"PK\x03\x04"):
        cause = "this is a checkpoint, not a GGUF file"
        return CheckpointError(path, cause, "Give the folder that holds it and its config.json.")
    other = f"this is not a GGUF file (it starts with {start[:8]!r})"
    return DFlashError(path, *(explain_placeholder(start) or (other, "Name a .gguf file.")))


class _Parser:
    """A cursor that fetches bytes as it needs them, and never more than the limits allow."""

    def __init__(self, read_at: ReadAt, file_size: int, path: Path, read_ahead: int) -> None:
        self._read_at = read_at
        self._file_size = file_size
        self._path = path
        self._read_ahead = read_ahead
        self._buffer = bytearray()
        self._array_items = 0
        self.position = 0

    def fail(self, cause: str) -> NoReturn:
        raise DFlashError(self._path, f"the GGUF header is damaged: {cause}", DOWNLOAD_AGAIN)

    def _limit(self, value: int, most: int, what: str) -> int:
        if value > most:
            self.fail(f"{what} is {value:,}, and the limit is {most:,}")
        return value

    def _fetch(self, end: int) -> None:
        if end <= len(self._buffer):
            return
        self._limit(end, limits.HEADER_BYTES, "its size in bytes")
        while (have := len(self._buffer)) < end:
            wanted = min(max(end - have, self._read_ahead), self._file_size - have)
            if end > self._file_size or not (chunk := self._read_at(have, wanted)):
                cause = f"the file is cut off inside its header, after {self._file_size:,} bytes"
                raise DFlashError(self._path, cause, DOWNLOAD_AGAIN)
            self._buffer += chunk

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        self._fetch(self.position)
        with memoryview(self._buffer) as view:
            return bytes(view[start : self.position])

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def preamble(self) -> tuple[int, int]:
        """The counts of tensors and of keys."""
        self._fetch(min(self._file_size, 64))
        if not self._buffer.startswith(b"GGUF"):
            raise _other_format(self._path, bytes(self._buffer[:64]))
        _, version, tensors, keys = self._unpack("4sIQQ")
        if version not in (2, 3):
            kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            fix = "Use a little-endian file of version 2 or 3."
            raise DFlashError(self._path, f"{kind} is not supported", fix)
        self._limit(tensors, limits.TENSORS, "the number of tensors")
        return tensors, self._limit(keys, limits.KEYS, "the number of keys")

    def text(self, most: int, what: str) -> str:
        (size,) = self._unpack("Q")
        return decode_text(self._take(self._limit(size, most, f"the length of {what}")))

    def _value_type(self, key: str) -> ValueType:
        (type_id,) = self._unpack("I")
        if type_id > ValueType.FLOAT64:
            self.fail(f"{key} has the unknown value type {type_id}")
        return ValueType(type_id)

    def entry(self, key: str) -> Entry:
        kind = self._value_type(key)
        if kind == ValueType.STRING:
            return Entry(kind, self.text(limits.STRING_BYTES, key))
        if kind != ValueType.ARRAY:
            return Entry(kind, self._unpack(STRUCT_CODES[kind])[0])
        item_type = self._value_type(key)
        if item_type == ValueType.ARRAY:
            self.fail(f"{key} nests arrays, which no loader reads")
        (count,) = self._unpack("Q")
        self._array_items += count
        self._limit(self._array_items, limits.ARRAY_ITEMS, f"the number of array items at {key}")
        if item_type == ValueType.STRING:
            size = self._skip_strings(count) - self.position
        else:
            size = count * struct.calcsize(f"<{STRUCT_CODES[item_type]}")
        return Entry(kind, Array(item_type, count, self._take(size)))

    def _skip_strings(self, count: int) -> int:
        """Where `count` strings end. This loop is nearly all of a header's cost."""
        end, buffer, length_at = self.position, self._buffer, LENGTH.unpack_from
        for left in range(count, 0, -1):
            try:
                end += 8 + length_at(buffer, end)[0]
            except (struct.error, OverflowError):
                # Each string still to come takes 8 bytes or more, so this stays in the header.
                self._fetch(end + 8 * left)
                end += 8 + length_at(buffer, end)[0]
        return end

    def tensor(self) -> tuple[str, Shape, int, int]:
        """A tensor's name, shape, type id, and offset from the start of the data."""
        name = self.text(limits.TENSOR_NAME_BYTES, "a tensor name")
        rank = self._limit(self._unpack("I")[0], limits.DIMENSIONS, f"the rank of {name}")
        *sizes, type_id, offset = self._unpack(f"{rank}QIQ")
        return name, tuple(reversed(sizes)) or (1,), type_id, offset
