"""What `--target` and `--draft` name, as GGUFs. A checkpoint is converted once, into the cache."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..convert.cached import LargeCachedFile, cache_folder
from ..convert.conversion import Conversion
from ..convert.types import DEFAULT_TYPE, RECIPES
from ..formats.errors import DFlashError, RoleError, StrPath, printable
from ..formats.files import user_path
from ..formats.hub import (
    list_ggufs,
    names_checkpoint,
    remote_repo,
    resolve_checkpoint,
    resolve_gguf,
)
from ..formats.quant_tags import pick_gguf
from ..formats.swap import noticing_a_swap, role_of
from ..runtime.options import EngineConfig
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
    checkpoint = _Checkpoint(repo or name, (tag or DEFAULT_TYPE).lower())
    # The cache first, so that a second run asks nothing of the network.
    for entry in checkpoint.entries(target):
        if entry.is_sound():
            return entry.path
    if repo and (models := list_ggufs(name, repo)):
        return f"{repo}/{pick_gguf(name, models, tag, draft=target is not None)}"
    if checkpoint.type not in RECIPES:
        cause = f"that repository has no GGUF, and {tag} is not a type that we convert to"
        raise DFlashError(name, cause, f"Choose a tag from {', '.join(RECIPES)}.")
    return checkpoint.convert(target)


@dataclass(frozen=True)
class _Checkpoint:
    source: StrPath
    type: str

    def entries(self, target: StrPath | None) -> list[LargeCachedFile]:
        """Where it would be as a model of its own, and as a DFlash draft for `target`."""
        return [self._entry(None), *([self._entry(target)] if target else [])]

    def convert(self, target: StrPath | None) -> Path:
        if role_of(self.source) != "draft":
            target = None
        elif target is None:
            cause = "this is a draft, which cannot run without a target"
            raise RoleError(
                self.source, cause, "Give the model that it was trained for as --target."
            )
        entry = self._entry(target)
        base = resolve_gguf(target) if target else None
        note(printable(f"Converting {os.fspath(self.source)}, once, to {entry.path}"))
        with progress_bar("Converting") as progress:
            entry.make(Conversion(self.source, base, [self.type], for_own_use=True), progress)
        return entry.path

    def _entry(self, target: StrPath | None) -> LargeCachedFile:
        """Local files are told apart by their paths, and watched for changes."""
        source, inputs = _identity(self.source), []
        if os.path.lexists(user_path(self.source)):
            location = resolve_checkpoint(self.source)
            name, inputs = (
                location.model_name,
                sorted(filter(os.path.exists, location.model_files())),
            )
        else:
            name = source.split("/", 1)[1].replace("/", "-")
        if target and os.path.lexists(user_path(target)):
            inputs.append(user_path(target))
        key = hashlib.sha256(os.fsencode(f"{source}\0{_identity(target) if target else ''}"))
        folder = cache_folder() / "models" / key.hexdigest()[:16]
        return LargeCachedFile(folder / f"{name}-{self.type}.gguf", inputs)


def _identity(name: StrPath) -> str:
    path = user_path(name)
    return os.path.realpath(path) if os.path.lexists(path) else os.fspath(name).rstrip("/")
