"""Where the cache keeps a checkpoint's GGUF."""

import hashlib
import os

from ..formats.cache import cache_folder
from ..formats.errors import StrPath
from ..formats.files import user_path
from ..formats.hub.model_ref import ModelRef
from ..formats.hub.resolve import local_checkpoint
from .cached import CachedFile


def cache_entry(source: StrPath, type: str, target: StrPath | None) -> CachedFile:
    """`target` is that of a DFlash draft. Local files go by their paths."""
    identity = _identity(source)
    if ref := ModelRef.parse(source):
        name = ref.id.split("/", 1)[1].replace("/", "-")
    elif location := local_checkpoint(source):
        name = location.model_name
    else:
        name = os.path.basename(identity)  # noqa: PTH119
    key = hashlib.sha256(os.fsencode(f"{identity}\0{_identity(target) if target else ''}"))
    folder = cache_folder() / "models" / key.hexdigest()[:16]
    return CachedFile(folder / f"{name}-{type}.gguf", source, target)


def _identity(name: StrPath) -> str:
    ref = ModelRef.parse(name)
    return ref.id if ref else os.path.realpath(user_path(name))
