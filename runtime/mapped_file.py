"""Noticing that a loaded model's file no longer holds the bytes that were loaded."""

import os
import time
import weakref
from pathlib import Path

import psutil
from xxhash import xxh3_128

from ..formats.errors import DFlashError
from ..formats.gguf.splits import split_names

_PIECE_BYTES = 1 << 18
# File times come from a coarse clock, so a write this soon after another may get the same one.
_CLOCK_TICK_NS = 10_000_000


class MappedFile:
    """A model file as it was when loaded. Touching, deleting or renaming it does no harm."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        # Not at exit, when another thread may still be running a pass.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._status = self._current_status()
        self._size = self._status[0]
        # A model that does not fit in memory would be read from the disk once more at every load.
        whole = self._size * (len(split_names(path.name)) or 1)
        self._goes_by_bytes = whole <= psutil.virtual_memory().total
        self._loaded = self._version(self._status)
        self._unchanged = True

    @property
    def digest(self) -> bytes:
        """It differs from that of any file with other bytes."""
        if self._goes_by_bytes:
            return b"%x" % self._loaded
        return repr((os.fstat(self._descriptor).st_ino, *self._status)).encode()

    def require_unchanged(self) -> None:
        """Raise if it has other bytes: its weights would be another model's, or missing."""
        if (status := self._current_status()) != self._status:
            self._unchanged = status[0] == self._size and self._version(status) == self._loaded
            self._status = status
        if not self._unchanged:
            fix = "Load it again. To replace a model in use, write another file and rename that."
            raise DFlashError(self.path, "it has changed since it was loaded", fix)

    def _current_status(self) -> tuple[int, int, int]:
        """Unlike the time of modification, that of the last change cannot be put back."""
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _version(self, status: tuple[int, int, int]) -> int:
        """A digest of its bytes, or else its time of modification."""
        if not self._goes_by_bytes:
            return status[1]
        if 0 <= (age := time.time_ns() - status[2]) < _CLOCK_TICK_NS:
            time.sleep((_CLOCK_TICK_NS - age) / 1e9)
        digest = xxh3_128()
        for offset in range(0, self._size, _PIECE_BYTES):
            digest.update(os.pread(self._descriptor, _PIECE_BYTES, offset))
        return digest.intdigest()
