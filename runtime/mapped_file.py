"""Noticing that a loaded model's file no longer holds the bytes that were loaded."""

import os
import time
import weakref
from pathlib import Path

from xxhash import xxh3_128

from ..formats.errors import DFlashError
from ..formats.splits import split_names
from .system import free_memory

_PIECE_BYTES = 1 << 18
# A model that does not fit in memory would be read from the disk once more, at every load.
_SAMPLES, _SAMPLE_BYTES = 4096, 1 << 14
# File times come from a coarse clock, so a write this soon after another may get the same one.
_CLOCK_TICK_NS = 10_000_000


class MappedFile:
    """A model file as it was when loaded. Touching, deleting or renaming it does no harm."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = self._current_status()
        self._size = self._status[0]
        fits = self._size * (len(split_names(path.name)) or 1) <= free_memory()
        self._length = _PIECE_BYTES if fits else _SAMPLE_BYTES
        self._stride = _PIECE_BYTES if fits else max(self._size // _SAMPLES, _SAMPLE_BYTES)
        self._loaded = self._digest(self._status)
        self._unchanged = True

    def require_unchanged(self) -> None:
        """Raise if it has other bytes: its weights would be another model's, or missing."""
        if (status := self._current_status()) != self._status:
            self._unchanged = status[0] == self._size and self._digest(status) == self._loaded
            self._status = status
        if not self._unchanged:
            fix = "Load it again. To replace a model in use, write another file and rename that."
            raise DFlashError(self._path, "it has changed since it was loaded", fix)

    def _current_status(self) -> tuple[int, int, int]:
        """Unlike the time of modification, that of the last change cannot be put back."""
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _digest(self, status: tuple[int, int, int]) -> int:
        if 0 <= (age := time.time_ns() - status[2]) < _CLOCK_TICK_NS:
            time.sleep((_CLOCK_TICK_NS - age) / 1e9)
        digest = xxh3_128()
        for offset in range(0, self._size, self._stride):
            digest.update(os.pread(self._descriptor, self._length, offset))
        return digest.intdigest()
