"""What `--target` and `--draft` name, as GGUFs. A checkpoint is converted once, into the cache."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..convert.cached_checkpoint import cache_entry
from ..convert.conversion import Conversion
from ..convert.types import DEFAULT_TYPE, RECIPES
from ..formats.errors import DFlashError, RoleError, StrPath, printable
from ..formats.hub import (
    find_gguf,
    means_checkpoint,
    names_checkpoint,
    remote_repo,
    resolve_checkpoint,
    resolve_gguf,
)
from ..formats.swap import noticing_a_swap, role_of
from ..runtime.options import EngineConfig
from ..validate.findings import fill_fix
from .options import Flags, setup_arguments
from .progress import progress_bar
from .terminal import note

if TYPE_CHECKING:
    from ..runtime.engine import Engine


def open_engine(flags: Flags) -> "Engine":
    """The engine that a command's flags ask for."""
    from ..runtime.engine import Engine

    # A wrong flag should cost no download.
    EngineConfig(**setup_arguments(flags))
    return Engine(*gguf_pair(flags["target"], flags["draft"]), **setup_arguments(flags))


def gguf_pair(target: StrPath, draft: StrPath | None) -> tuple[StrPath, StrPath | None]:
    """Names that `Engine` takes."""
    with noticing_a_swap(draft, target):
        target_gguf = as_gguf(target)
        return target_gguf, None if draft is None else as_gguf(draft, target_gguf)


def as_gguf(name: StrPath, target: StrPath | None = None) -> StrPath:
    """A GGUF's name for a target or, with `target`, for its draft."""
    repo, tag = remote_repo(name) or (None, None)
    if not (repo or names_checkpoint(name)):
        return name
    source, type, is_draft = repo or name, (tag or DEFAULT_TYPE).lower(), target is not None
    # The cache first, so that a second run asks nothing of the network. A small model is there
    # on its own, and a DFlash draft with its target.
    for made_for in {None, target}:
        if (entry := cache_entry(source, type, made_for)).is_sound():
            return entry.path
    if not means_checkpoint(name, draft=is_draft):
        return find_gguf(name, draft=is_draft)
    if type not in RECIPES:
        cause = f"that repository has no {tag} GGUF, and that is not a type that we convert to"
        raise DFlashError(name, cause, f"Choose a tag from {', '.join(RECIPES)}.")
    return _convert(source, type, target)


def _convert(source: StrPath, type: str, target: StrPath | None) -> Path:
    resolve_checkpoint(source, weights=False)  # A mistyped name fails before anything is announced.
    if role_of(source) != "draft":
        target = None
    elif target is None:
        cause = "this is a draft, which cannot run without a target"
        raise RoleError(source, cause, "Give the model that it was trained for as --target.")
    entry, base = cache_entry(source, type, target), resolve_gguf(target) if target else None
    note(printable(f"Converting {os.fspath(source)}, once, to {entry.path}"))
    try:
        with progress_bar("Converting") as progress:
            entry.make(Conversion(source, base, [type], for_own_use=True), progress)
    except DFlashError as error:
        if isinstance(error, RoleError) or "--" not in error.fix:
            raise
        # The flag that the fix names is not one of this command's.
        names = {"source": os.fspath(source), "target": os.fspath(target or "")}
        command = fill_fix(
            "dflash-gguf convert {source}" + " --target {target}" * bool(target), names
        )
        raise DFlashError(
            error.subject, error.cause, f"Run `{command}` first. {error.fix}"
        ) from None
    return entry.path
