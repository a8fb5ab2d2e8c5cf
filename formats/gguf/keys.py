"""Typed reading and writing of a header's keys. Reading gathers faults instead of stopping."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from .entries import Array, Entry, Scalar, ValueType
from .faults import Defect, Fault
from .header import Header

U32, I32, F32 = ValueType.UINT32, ValueType.INT32, ValueType.FLOAT32
BOOL, STRING = ValueType.BOOL, ValueType.STRING

ARCHITECTURE = "general.architecture"
NAME = "general.name"
# The sizes that targets and drafts both have.
CONTEXT = ".context_length"
HIDDEN = ".embedding_length"
LAYERS = ".block_count"
FFN = ".feed_forward_length"
HEADS = ".attention.head_count"
KV_HEADS = ".attention.head_count_kv"
KEY_SIZE = ".attention.key_length"
VALUE_SIZE = ".attention.value_length"
EPSILON = ".attention.layer_norm_rms_epsilon"
VOCAB = ".vocab_size"
# Keys that only this project reads.
OWN = "dflash_gguf."
# The double behind a FLOAT32 key, where seven digits do not give it back.
_EXACT = OWN + "exact."
_LARGEST_F32 = float(np.finfo(np.float32).max)


def _as_written(value: float) -> float:
    """The shortest decimal with the same float32 bits: 1e-06, not 9.999999974752427e-07."""
    return float(str(np.float32(value)))


class _Keys:
    def __init__(self, architecture: str) -> None:
        self.architecture = architecture

    def full(self, key: str) -> str:
        """A key that starts with a dot belongs under the architecture's name."""
        return self.architecture + key if key.startswith(".") else key


class KeyWriter(_Keys):
    """Gathers entries in the order in which they are set."""

    def __init__(self, architecture: str) -> None:
        super().__init__(architecture)
        self.entries = {ARCHITECTURE: Entry(STRING, architecture)}

    def put(self, key: str, kind: ValueType, value: Scalar | Sequence[Scalar] | None) -> None:
        """Set `key`, unless `value` is None."""
        if value is None:
            return
        self.entries[self.full(key)] = Entry.of(kind, value)
        if kind == F32 and isinstance(value, int | float) and _as_written(value) != value:
            self.entries[_EXACT + key.lstrip(".")] = Entry(ValueType.FLOAT64, value)


class KeyReader(_Keys):
    """Gives None for a key that is absent or at fault, and notes the fault."""

    def __init__(self, header: Header, architecture: str) -> None:
        super().__init__(architecture)
        self.header = header
        self.faults: list[Fault] = []

    def __contains__(self, key: str) -> bool:
        return self.full(key) in self.header.entries

    def fault(self, defect: Defect, message: str, setting: str | None = None) -> None:
        """Note a fault, once."""
        if (fault := Fault(defect, message, setting=setting)) not in self.faults:
            self.faults.append(fault)

    def require(self, *keys: str) -> None:
        """Note those of `keys` that are absent."""
        for key in keys:
            if key not in self:
                self.fault(Defect.MISSING_KEY, f"the key {self.full(key)} is missing")

    def assume(self, key: str, value: object, setting: str) -> None:
        """Note, if `key` is absent, that `value` stands in for it."""
        if key not in self:
            message = f"{self.full(key)} is absent, so {value} is assumed"
            self.fault(Defect.ASSUMED_KEY, message, setting)

    def is_array(self, key: str) -> bool:
        """Whether `key` holds an array."""
        return isinstance(self.header.metadata.get(self.full(key)), Array)

    def _scalar(self, key: str, kind: ValueType) -> Any:
        entry = self.header.entries.get(self.full(key))
        if entry and entry.type != kind:
            self.fault(Defect.KEY_TYPE, f"{self.full(key)} is {entry.type_name}, not {kind.name}")
            return None
        return entry and entry.value

    def array(self, key: str, *kinds: ValueType) -> Array | None:
        """An array whose items are of one of `kinds`."""
        entry = self.header.entries.get(self.full(key))
        if entry is None:
            return None
        if isinstance(entry.value, Array) and entry.value.item_type in kinds:
            return entry.value
        message = f"{self.full(key)} is {entry.type_name}, not an array of {kinds[0].name}"
        self.fault(Defect.KEY_TYPE, message)
        return None

    def items(self, key: str, least: int, most: int, *kinds: ValueType) -> tuple[Any, ...] | None:
        """The items of an array that has from `least` to `most` of them."""
        array = self.array(key, *kinds)
        if array is None or not self.within(
            f"the length of {self.full(key)}", len(array), least, most
        ):
            return None
        return array.items

    def within(self, what: str, value: float, least: float, most: float) -> bool:
        """Whether `value` is in range; a fault if it is not."""
        if not least <= value <= most:
            allowed = f"{least}" if least == most else f"from {least} to {most}"
            self.fault(Defect.KEY_VALUE, f"{what} is {value}, and must be {allowed}")
        return least <= value <= most

    def text(self, key: str) -> str | None:
        """A STRING."""
        value: str | None = self._scalar(key, STRING)
        return value

    def flag(self, key: str) -> bool | None:
        """A BOOL."""
        value: bool | None = self._scalar(key, BOOL)
        return value

    def count(self, key: str, most: int = 0xFFFFFFFF, least: int = 1) -> int | None:
        """A UINT32 from `least` to `most`."""
        value: int | None = self._scalar(key, U32)
        return (
            value if value is not None and self.within(self.full(key), value, least, most) else None
        )

    def real(self, key: str, *, zero_is_unset: bool = False) -> float | None:
        """A finite FLOAT32 above zero."""
        value = self._scalar(key, F32)
        if value is None or (zero_is_unset and value == 0):
            return None
        if not (math.isfinite(value) and value > 0):
            self.fault(Defect.KEY_VALUE, f"{self.full(key)} is {value:g}, not a positive number")
            return None
        # Whoever edits the standard key knows nothing of ours, so ours may only add digits.
        exact = self._scalar(_EXACT + key.lstrip("."), ValueType.FLOAT64)
        if (
            exact
            and 0 < exact < _LARGEST_F32
            and struct.pack("f", exact) == struct.pack("f", value)
        ):
            return float(exact)
        return _as_written(value)
