"""The kinds of draft. Each says for itself how its file is known, checked and sized."""

from collections.abc import Callable
from pathlib import Path

from ...formats.errors import StrPath
from ...formats.gguf.header import Header, read_header
from .base import Draft
from .dflash import DFlashDraft
from .small_model import SmallModelDraft

__all__ = ["DFlashDraft", "Draft", "SmallModelDraft", "read_any_draft"]

# The last one takes any file.
_KINDS: tuple[type[Draft], ...] = (DFlashDraft, SmallModelDraft)


def read_any_draft(path: StrPath, read: Callable[[Path], Header] = read_header) -> Draft:
    """Read its headers through `read`."""
    header = read(Path(path))
    kind = next(kind for kind in _KINDS if kind.recognises(header))
    return kind.read(header, read)
