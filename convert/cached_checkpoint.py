"""Where the cache keeps a checkpoint's GGUF."""

import hashlib
import os

from ..formats.errors import StrPath
from ..formats.files import user_path
from ..formats.hub import resolve_checkpoint
from .cached import LargeCachedFile, cache_folder


def cache_entry(source: StrPath, type: str, target: StrPath | None) -> LargeCachedFile:
    """`target` is that of a DFlash draft. Local files go by their paths, and are watched."""
    identity, inputs = _identity(source), []
    if os.path.lexists(user_path(source)):
        location = resolve_checkpoint(source)
        name = location.model_name
        inputs = sorted(filter(os.path.exists, location.model_files()))
    else:
        name = identity.split("/", 1)[1].replace("/", "-")
    if target and os.path.isfile(user_path(target)):  # noqa: PTH113
        inputs.append(user_path(target))
    key = hashlib.sha256(os.fsencode(f"{identity}\0{_identity(target) if target else ''}"))
    folder = cache_folder() / "models" / key.hexdigest()[:16]
    return LargeCachedFile(folder / f"{name}-{type}.gguf", inputs)


def _identity(name: StrPath) -> str:
    path = user_path(name)
    return os.path.realpath(path) if os.path.lexists(path) else os.fspath(name).rstrip("/")
