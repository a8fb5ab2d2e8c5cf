"""Noticing that a loaded model's file has been written to."""

import os
import weakref
from pathlib import Path

from ..formats.errors import DFlashError


class MappedFile:
    """A model file as it was when loaded. Deleting or renaming it does no harm."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._loaded = self._version()

    def require_unchanged(self) -> None:
        """Raise if it was written to: its weights would be another model's, or missing."""
        if self._version() != self._loaded:
            fix = "Load it again. To replace a model in use, write another file and rename that."
            raise DFlashError(self._path, "it has changed since it was loaded", fix)

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
