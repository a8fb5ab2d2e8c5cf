"""The kinds of draft. Each says for itself how its file is known, checked and sized."""

from functools import cache
from pathlib import Path

from ...formats.errors import StrPath
from ...formats.files import user_path
from ...formats.gguf.header import read_header
from ...formats.target.file import TargetFile
from ...formats.target.head import declared_head
from .base import Draft, Reader
from .dflash import DFlashDraft
from .head import HeadDraft
from .small_model import SmallModelDraft

__all__ = ["DFlashDraft", "Draft", "HeadDraft", "SmallModelDraft", "own_head", "read_any_draft"]

# The last one takes any file.
_KINDS: tuple[type[Draft], ...] = (DFlashDraft, HeadDraft, SmallModelDraft)


def read_any_draft(
    path: StrPath, read: Reader = read_header, target: TargetFile | None = None
) -> Draft:
    """Read its headers through `read`. The `target`'s own file stands for the head inside it."""
    is_target = target and any(user_path(path).resolve() == part.resolve() for part in target.paths)
    if target and is_target and (head := own_head(target)):
        return head
    read = cache(read)
    header = read(Path(path))
    kind = next(kind for kind in _KINDS if kind.recognises(header, read))
    return kind.read(header, read)


def own_head(target: TargetFile) -> HeadDraft | None:
    """The MTP head inside `target`, unless its header shows that it cannot run."""
    head = declared_head(target)
    return HeadDraft(head) if head and not head.obstacle else None
