"""Writing a prompt cache's files on a thread of its own, so that no pass waits for the disk."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from ....formats.errors import warn
from ...target.slot import Bytes
from .folder import Folder

# The bytes that may wait for the disk, apart from the newest file's.
_BACKLOG_BYTES = 256 << 20


class _Worker:
    """One thread and its queue. Ctrl-C can leave the locks of a `ThreadPoolExecutor` held."""

    def __init__(self) -> None:
        self.queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="prompt-cache", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Return once all that was queued is done."""
        self.queue.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        while work := self.queue.get():
            work()
            del work  # or it would keep its writer alive


class Writer:
    """A `Folder` that also has the files which still wait. For one caller at a time."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._warned = self._finished = False
        self._process = os.getpid()
        self._worker: _Worker | None = None
        self._waiting: dict[str, Bytes] = {}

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
        self._finished = True
        self._follow_fork()
        if self._worker:
            self._worker.stop()

    def _follow_fork(self) -> None:
        """The thread stays with the parent, and so does its work."""
        if self._process != os.getpid():
            self._process, self._worker, self._waiting = os.getpid(), None, {}

    def _submit(self, work: Callable[[], None]) -> None:
        self._follow_fork()
        if self._finished:
            self._try(work)
            return
        if self._worker is None:
            self._worker = _Worker()
            # For an engine that is dropped without being closed. This also runs at exit.
            weakref.finalize(self, self._worker.stop)
        self._worker.queue.put(partial(self._try, work))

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
