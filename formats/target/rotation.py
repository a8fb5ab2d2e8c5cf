"""Targets that store their embedding or head in a Hadamard-rotated basis."""

from dataclasses import dataclass

from .. import limits
from ..gguf.faults import Defect
from ..gguf.keys import I32, STRING, U32, KeyReader

_PREFIX = "prism.hadamard."


@dataclass(frozen=True)
class Rotation:
    """A stored row is H(signs * row), where H is the normalised Hadamard matrix of each block."""

    block_size: int
    signs: tuple[int, ...]


def read_rotations(keys: KeyReader, width: int, tables: dict[str, str]) -> dict[str, Rotation]:
    """By role, the rotations of `tables`, which maps roles to tensor names."""
    names = [
        name
        for key in ("weight_names", "inverse_weight_names")
        for name in keys.items(_PREFIX + key, 0, limits.TENSORS, STRING) or ()
    ]
    roles = [role for role, name in tables.items() if name in names]
    if not roles:
        return {}
    keys.require(_PREFIX + "block_size")
    block = keys.count(_PREFIX + "block_size", limits.HEADS) or 1
    signs = _signs(keys, width) if keys.text(_PREFIX + "sign_mode") == "explicit" else (1,) * width
    if block.bit_count() != 1 or width % block or len(signs) != width:
        keys.fault(Defect.KEY_VALUE, f"its Hadamard rotation does not fit the width {width}")
    return dict.fromkeys(roles, Rotation(block, signs))


def _signs(keys: KeyReader, width: int) -> tuple[int, ...]:
    """One list holds the signs for every width, end to end."""
    widths = keys.items(_PREFIX + "sign_widths", 1, limits.TENSORS, I32, U32) or ()
    values = keys.items(_PREFIX + "sign_values", 1, limits.ARRAY_ITEMS, I32) or ()
    if width not in widths:
        return ()
    start = sum(widths[: widths.index(width)])
    return values[start : start + width]
