"""The files of a prompt cache: their format, their privacy and the limit on their size."""

import contextlib
import os
import re
import shutil
import struct
import time
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from xxhash import xxh3_128

from ....formats.errors import DFlashError
from ...target.slot import Bytes

FORMAT_VERSION = 1
# The magic, the format version, and a checksum of the file's name and of the bytes that follow.
_HEADER = struct.Struct("<4sI16s")
_MAGIC = b"DFPC"
_NAME = re.compile(r"(\d+)-[0-9a-f]{40}")
# What a file counts for at least. It bounds their number, and so the time to list them.
_LEAST_BYTES = 64 << 10
# Room is made down to this share of the limit, so that the files are seldom listed.
_AFTER_EVICTION = 0.9
# What is left free on the disk: a twentieth of it, up to this.
_SPARE_BYTES = 1 << 30
_LOCK_SECONDS = 5


class Folder:
    """Files of at most `limit` bytes in all, which any number of processes may share.

    They lie in a folder of our own below `path`, since their names alone would confirm a guess.
    """

    def __init__(self, path: Path, limit: int) -> None:
        self.path, self._limit = path, limit
        self._own = path.absolute() / "dflash-gguf-prompts"
        # At least the bytes of all files. Like `_partial`, it is only for whoever holds the lock.
        self._tally, self._partial = self._own / "size", self._own / "partial"
        self._counted = self._locked_out = False
        try:
            self._make_private()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            fix = "Give a folder that is yours, or one that you can create."
            raise DFlashError(path, f"it cannot hold a prompt cache: {cause}", fix) from None

    def has(self, name: str) -> bool:
        """Whether there is such a file. It may still turn out to be damaged."""
        return os.path.isfile(self._own / name)  # noqa: PTH113 (Path.is_file can raise)

    def read(self, name: str) -> Bytes | None:
        """None if the file is missing or damaged. A damaged one is removed, to be written anew."""
        with contextlib.suppress(OSError), (self._own / name).open("rb") as file:
            # The folder may have been deleted since, and made again by someone else.
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                whole = np.fromfile(file, np.uint8)
                data = whole[_HEADER.size :]
                if whole[: _HEADER.size].tobytes() == _header(name, data):
                    return data
                (self._own / name).unlink()
        return None

    def touch(self, name: str, used: int) -> None:
        """Note that a file was `used` then, in nanoseconds. The longest unused go first."""
        with contextlib.suppress(FileNotFoundError):
            # A text that began later may share it.
            if not used < (self._own / name).stat().st_mtime_ns <= time.time_ns():
                os.utime(self._own / name, ns=(used, used))

    def write(self, name: str, data: Bytes, used: int) -> None:
        """The file appears whole or not at all. After a power cut, its checksum tells."""
        self._make_private()
        # A process that is stopped while it holds the lock is waited for once, not for each file.
        patience, self._locked_out = 0 if self._locked_out else _LOCK_SECONDS, True
        with FileLock(self._own / "lock", patience, mode=0o600):
            self._locked_out = False
            self._partial.unlink(missing_ok=True)
            self._reserve(max(_HEADER.size + data.nbytes, _LEAST_BYTES))
            try:
                _write(self._partial, _header(name, data), data.data)
                os.utime(self._partial, ns=(used, used))
                self._partial.replace(self._own / name)
            finally:
                self._partial.unlink(missing_ok=True)

    def _make_private(self) -> None:
        self._own.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._own.mkdir(0o700, exist_ok=True)
        status = self._own.lstat()
        # Whoever can put files there decides what the model has read.
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{self._own.name} in it belongs to another user")
        if status.st_mode & 0o077:
            self._own.chmod(0o700)

    def _reserve(self, size: int) -> None:
        """Count a file of `size` bytes, after making room for it."""
        disk = shutil.disk_usage(self._own)
        free = disk.free - min(disk.total // 20, _SPARE_BYTES)
        total = self._read_tally() if self._counted else None
        if total is None or size > min(self._limit - total, free):
            total = self._evict(size, free)
        self._counted = True
        _write(self._tally, b"%d" % (total + size))

    def _read_tally(self) -> int | None:
        try:
            return abs(int(self._tally.read_bytes()))
        except (OSError, ValueError):
            return None

    def _evict(self, size: int, free: int) -> int:
        """Remove files until one of `size` bytes fits, and return the bytes of those left."""
        files = []
        for path in self._own.iterdir():
            if match := _NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    # A piece is of no use without those before it, so a text goes from its end.
                    age = status.st_mtime_ns, -int(match[1])
                    files.append((age, max(status.st_size, _LEAST_BYTES), path))
        total = sum(counted for _, counted, _ in files)
        most = min(self._limit, total + free)
        if size > most:
            raise OSError("the disk is nearly full" if size <= self._limit else "it is too small")
        if total + size > most:
            for _, counted, path in sorted(files):
                if total + size <= _AFTER_EVICTION * most:
                    break
                path.unlink(missing_ok=True)
                total -= counted
        return total


def _header(name: str, data: Bytes) -> bytes:
    checksum = xxh3_128(name.encode())
    checksum.update(data.data)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, checksum.digest())


def _write(path: Path, *parts: bytes | memoryview) -> None:
    with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.writelines(parts)
