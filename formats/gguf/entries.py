"""GGUF key/value entries: their types, their bytes, and arrays that decode only when used."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from gguf import GGUFValueType

ValueType = GGUFValueType
Scalar = bool | int | float | str

STRUCT_CODES = {
    ValueType.UINT8: "B",
    ValueType.INT8: "b",
    ValueType.UINT16: "H",
    ValueType.INT16: "h",
    ValueType.UINT32: "I",
    ValueType.INT32: "i",
    ValueType.FLOAT32: "f",
    ValueType.BOOL: "?",
    ValueType.UINT64: "Q",
    ValueType.INT64: "q",
    ValueType.FLOAT64: "d",
}
LENGTH = struct.Struct("<Q")


def decode_text(raw: bytes) -> str:
    """Text that encodes back to `raw` even where that is not UTF-8."""
    return raw.decode("utf-8", "surrogateescape")


def encode_scalar(kind: ValueType, value: Scalar) -> bytes:
    """The bytes of one value in a file."""
    if isinstance(value, str):
        raw = value.encode("utf-8", "surrogateescape")
        return LENGTH.pack(len(raw)) + raw
    return struct.pack(f"<{STRUCT_CODES[kind]}", value)


@dataclass(frozen=True)
class Array:
    """An array kept as its bytes, so that a token list costs nothing to copy or compare."""

    item_type: ValueType
    count: int
    raw: bytes

    @classmethod
    def of(cls, item_type: ValueType, items: Sequence[Scalar]) -> Self:
        """Encode `items`."""
        return cls(item_type, len(items), b"".join(encode_scalar(item_type, x) for x in items))

    def byte_strings(self) -> list[bytes]:
        """The undecoded items of an array of strings."""
        raw, length_at, end = self.raw, LENGTH.unpack_from, 0
        return [
            raw[(start := end + 8) : (end := start + length_at(raw, end)[0])]
            for _ in range(self.count)
        ]

    @cached_property
    def items(self) -> tuple[Any, ...]:
        """The decoded items."""
        if self.item_type == ValueType.STRING:
            return tuple(map(decode_text, self.byte_strings()))
        return struct.unpack(f"<{self.count}{STRUCT_CODES[self.item_type]}", self.raw)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.items[index]

    def __repr__(self) -> str:
        return f"Array({self.item_type.name} x {self.count})"


@dataclass(frozen=True)
class Entry:
    """One typed value of a header."""

    type: ValueType
    value: Scalar | Array

    @classmethod
    def of(cls, kind: ValueType, value: Scalar | Sequence[Scalar]) -> Self:
        """A scalar of type `kind`, or an array of them."""
        if isinstance(value, Scalar):
            return cls(kind, value)
        return cls(ValueType.ARRAY, Array.of(kind, value))

    @property
    def type_name(self) -> str:
        """The type as messages spell it."""
        if isinstance(self.value, Array):
            return f"an array of {self.value.item_type.name}"
        return self.type.name

    def encode(self, key: str) -> bytes:
        """The entry as it stands in a file, key first."""
        head = encode_scalar(ValueType.STRING, key) + struct.pack("<I", self.type)
        if isinstance(array := self.value, Array):
            return head + struct.pack("<IQ", array.item_type, array.count) + array.raw
        return head + encode_scalar(self.type, array)
