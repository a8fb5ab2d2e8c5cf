"""Noticing that a draft and its target were given in each other's place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from .checkpoint import read_config
from .draft_file import is_draft
from .errors import DFlashError, RoleError, StrPath
from .hub import find_gguf, names_gguf, resolve_checkpoint
from .remote import header_reader
from .schemas import draft_view, is_draft_config


@contextmanager
def noticing_a_swap(draft: StrPath | None, target: StrPath | None) -> Iterator[None]:
    """Suggest a swap for a `RoleError`, but only if each file is what the other should be."""
    try:
        yield
    except RoleError as error:
        if role_of(draft) == "target" and role_of(target) == "draft":
            fix = "Are the draft and the target swapped?"
            raise RoleError(error.subject, error.cause, fix) from None
        raise


def role_of(name: StrPath | None) -> Literal["draft", "target"] | None:
    """What a GGUF or a checkpoint holds, from its header or config. None if that is unreadable."""
    if name is None:
        return None
    try:
        if names_gguf(name):
            name = find_gguf(name)
            return "draft" if is_draft(header_reader(name)(name)) else "target"
        config = draft_view(read_config(resolve_checkpoint(name, weights=False)))
        return "draft" if is_draft_config(config) else "target"
    except DFlashError:
        return None
