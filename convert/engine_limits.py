"""Holding a draft against what the chosen engine, and our own runtime, can run."""

from pathlib import Path

from ..formats.draft_file import open_draft
from .pairing import self_contained, shared
from .source import Draft
from .target import Target


def arrange_io(draft: Draft, target: Target | None, engine: str, io: str | None) -> Draft:
    """`draft` with the tables that `io` asks for."""
    if io is None:
        return draft
    return shared(draft, target) if io == "shared" else self_contained(draft, target)


def check_written(path: Path, draft: Draft, target: Target | None) -> None:
    """Read the new file back."""
    open_draft(path)
