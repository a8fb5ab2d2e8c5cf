"""An output file that appears whole or not at all."""

import errno
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from ..formats.errors import DFlashError
from .permissions import permitted_mode


class OutputError(DFlashError):
    """The place of an output is at fault, and not what was to go there."""


def check_output(path: Path, inputs: Collection[Path], force: bool) -> None:
    """Refuse a name that would destroy an input, or without `force` anything else."""
    for written in filter(os.path.exists, (path, _beside(path, "partial"), _beside(path, "lock"))):
        if any(source.exists() and written.samefile(source) for source in inputs):
            fix = "Choose another --output."
            raise OutputError(written, "it is an input of this conversion", fix)
        if not written.is_file():
            raise OutputError(written, "it is not a regular file", "Give --output a file name.")
    if os.path.lexists(path) and not force:
        raise _exists(path)


@contextmanager
def staged(
    path: Path,
    force: bool,
    check: Callable[[Path], object] = lambda _: None,
    inputs: Collection[Path] = (),
) -> Iterator[BinaryIO]:
    """A hidden file beside `path`, which takes that name if the block ends well and `check` too.

    Its own name is fixed, so what a killed run leaves behind is replaced by the next.
    From its first byte, only those who may read all of `inputs` may read it.
    """
    partial = _beside(path, "partial")
    with writing(path):
        partial.unlink(missing_ok=True)
        try:
            mode = permitted_mode(inputs, path)
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            check(partial)
            if not force and os.path.lexists(path):
                raise _exists(path)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the lock on `path`, and raise an `OutputError` for whatever cannot be written."""
    with _write_errors(path), _locked(path, wait):
        yield


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Free some space, or write it somewhere else."
            raise OutputError(path, "the disk is full", fix) from None
        cause = f"it cannot be written ({error.strerror})"
        raise OutputError(path, cause, "Write it somewhere else.") from None


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    name = _beside(path, "lock")
    lock = FileLock(name, blocking=wait)
    try:
        lock.acquire()
    except Timeout:
        cause, fix = "another conversion is writing it", "Wait for that one to end."
        raise OutputError(path, cause, fix) from None
    except OSError:
        pass  # Some network file systems have no locks.
    try:
        yield
    finally:
        # While it is held, so that no one else can hold it by then. On Windows filelock removes it.
        with suppress(OSError):
            name.unlink()
        lock.release()


def _exists(path: Path) -> OutputError:
    return OutputError(path, "it already exists", "Pass --force to replace it.")


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name}.{ending}")
