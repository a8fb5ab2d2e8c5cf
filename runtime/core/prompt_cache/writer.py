"""Writing a prompt cache's files on a thread of its own, so that no pass waits for the disk."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ....formats.errors import warn
from ...target.slot import Bytes
from .folder import Folder

# The bytes that may wait for the disk, apart from the newest file's.
_BACKLOG_BYTES = 256 << 20


class Writer:
    """A `Folder` that also has the files which still wait. For one caller at a time."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._warned = False
        self._start()

    @property
    def busy(self) -> bool:
        """Whether the disk has fallen so far behind that nothing more should be copied out."""
        self._follow_fork()
        return sum(data.nbytes for data in self._waiting.copy().values()) > _BACKLOG_BYTES

    def has(self, name: str) -> bool:
        """As `Folder.has`."""
        return name in self._waiting or self._folder.has(name)

    def read(self, name: str) -> Bytes | None:
        """As `Folder.read`."""
        data = self._waiting.get(name)
        return self._folder.read(name) if data is None else data

    def touch(self, name: str, used: int) -> None:
        """As `Folder.touch`, after all that waits."""
        self._submit(lambda: self._folder.touch(name, used))

    def write(self, name: str, data: Bytes, used: int) -> None:
        """As `Folder.write`. A failure only gets a warning."""

        def write() -> None:
            try:
                self._folder.write(name, data, used)
            finally:
                self._waiting.pop(name, None)

        self._follow_fork()
        self._waiting[name] = data
        self._submit(write)

    def finish(self) -> None:
        """Wait for all that waits. From now on, the caller's own thread writes."""
        self._follow_fork()
        self._thread.shutdown()

    def _start(self) -> None:
        self._process, self._thread = os.getpid(), ThreadPoolExecutor(1, "prompt-cache")
        self._waiting: dict[str, Bytes] = {}

    def _follow_fork(self) -> None:
        """The thread stays with the parent, and so does its work."""
        if self._process != os.getpid():
            self._start()

    def _submit(self, work: Callable[[], None]) -> None:
        self._follow_fork()
        try:
            self._thread.submit(self._try, work)
        except RuntimeError:  # after `finish`, and once Python is exiting
            self._try(work)

    def _try(self, work: Callable[[], None]) -> None:
        try:
            work()
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(
                    f"{self._folder.path}: the prompt cache could not keep a text, "
                    f"which will have to be read again: {error.strerror or error}"
                )
