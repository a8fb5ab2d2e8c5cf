"""Keeping loaded models safe from threads, signal handlers, forks, changing files and exit."""

import atexit
import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..cython_ext import openmp
from ..cython_ext.compute import Compute
from ..formats.errors import DFlashError
from .mapped_file import MappedFile

State = TypeVar("State")
T = TypeVar("T")

SPAWN_FIX = "Start the process with multiprocessing's spawn method, and open it there."


class Guard(Generic[State]):
    """Lends native state to one call at a time, until it is closed. Errors name `paths[0]`."""

    def __init__(
        self,
        state: State,
        paths: Iterable[Path],
        compute: Compute,
        on_close: Callable[[State], None] = lambda _: None,
        on_change: Callable[[State], None] = lambda _: None,
    ) -> None:
        # A head inside the target has the target's paths.
        paths = list(dict.fromkeys(paths))
        self._state: State | None = state
        self._path, self.files = paths[0], [MappedFile(path) for path in paths]
        self._on_close, self._on_change = on_close, on_change
        self._lock = threading.RLock()
        self._busy = False
        # Why it may no longer be used, and the fix.
        self._refusal: tuple[str, str] | None = None
        # Without OpenMP, ggml's own threads stay behind in the parent.
        self._survives_fork = compute.threads == 1 or openmp.IN_USE
        self._has_devices = compute.has_devices
        _guards.add(self)

    @property
    def state(self) -> State:
        """The state, for what is safe while another thread runs it."""
        state = self._state
        self.require_open()
        assert state is not None
        return state

    def require_open(self) -> None:
        """Raise if the state may no longer be used."""
        if self._refusal:
            if _exiting.is_set() and threading.current_thread().daemon:
                raise SystemExit  # ends the thread without a traceback
            raise DFlashError(self._path, *self._refusal)

    def run(self, work: Callable[[State], T]) -> T:
        """Do `work` once no other thread is using the state."""
        with self._lock:
            return self._lend(work)

    def try_run(self, work: Callable[[State], object]) -> bool:
        """Do `work`, or return False at once if another thread is using the state."""
        try:
            if not self._lock.acquire(blocking=False):
                return False
            self._lend(work)
            return True
        finally:
            # With no call before it, so that Ctrl-C cannot leave the lock held.
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass

    def close(self) -> None:
        """Refuse all further use, and free the state once the work in progress has ended."""
        self._refusal = "it has been closed", "Open it again."
        with self._lock:
            if not self._busy:
                self._free()

    def _lend(self, work: Callable[[State], T]) -> T:
        if self._busy:
            cause = "it was called from inside its own pass, as by a signal handler"
            raise DFlashError(self._path, cause, "Set a flag there, and call it afterwards.")
        try:
            self._busy = True
            state = self.state
            self._require_unchanged(state)
            return work(state)
        finally:
            self._busy = False
            if self._refusal:
                self._free()

    def _require_unchanged(self, state: State) -> None:
        try:
            for file in self.files:
                file.require_unchanged()
        except DFlashError:
            # The last pass may have read the new bytes, even if the old ones come back.
            self._on_change(state)
            raise

    def _free(self) -> None:
        state, self._state = self._state, None
        if state is not None:
            with contextlib.suppress(DFlashError):
                self._require_unchanged(state)
            self.files = []
            self._on_close(state)

    def after_fork(self) -> None:
        """In the child, go on only on the CPU, and if the parent was between two passes."""
        self._lock = threading.RLock()
        if self._refusal:
            return
        if self._has_devices:
            self._strand("its devices stayed with the parent when this process forked", SPAWN_FIX)
        elif self._busy or not self._survives_fork:
            self._strand("it was in use when this process forked", "Open it in the child.")

    def _strand(self, cause: str, fix: str) -> None:
        self._refusal = cause, fix
        # Never freed, even at exit: that could wait for threads that the child does not have,
        # or release the parent's memory on a device.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))
        self._state, self._busy = None, False


def _after_fork() -> None:
    for guard in _guards:
        guard.after_fork()


def _close_all() -> None:
    """Before ggml's own destructors run: Metal's aborts if any memory is still allocated."""
    _exiting.set()
    for guard in list(_guards):
        guard.close()


_exiting = threading.Event()
_guards: weakref.WeakSet[Guard[Any]] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
atexit.register(_close_all)
