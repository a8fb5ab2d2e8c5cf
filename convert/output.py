"""An output file that appears whole or not at all."""

import errno
import fcntl
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..formats.errors import DFlashError


def check_output(path: Path, inputs: Collection[Path], force: bool) -> None:
    """Refuse a name that would destroy an input, or without `force` anything else."""
    for written in filter(os.path.exists, (path, _partial(path))):
        if any(source.exists() and written.samefile(source) for source in inputs):
            fix = "Choose another --output."
            raise DFlashError(written, "it is an input of this conversion", fix)
        if not written.is_file():
            raise DFlashError(written, "it is not a regular file", "Give --output a file name.")
    if os.path.lexists(path) and not force:
        raise _exists(path)


@contextmanager
def staged(path: Path, force: bool) -> Iterator[tuple[Path, BinaryIO]]:
    """A hidden file beside `path`, which takes that name if the block ends well.

    Its own name is fixed, so what a killed run leaves behind is reused by the next.
    """
    partial = _partial(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(partial, path) as file:
            try:
                yield partial, file
                file.flush()
                os.fsync(file.fileno())
                if not force and os.path.lexists(path):
                    raise _exists(path)
                partial.replace(path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Free some space, or choose another --output or a smaller --type."
            raise DFlashError(path, "the disk is full", fix) from None
        cause = f"it cannot be written ({error.strerror})"
        raise DFlashError(path, cause, "Choose another --output.") from None


@contextmanager
def _locked(partial: Path, path: Path) -> Iterator[BinaryIO]:
    with os.fdopen(os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have renamed it between our open and our lock.
            ours = os.path.samestat(os.fstat(file.fileno()), partial.stat())
        except (BlockingIOError, FileNotFoundError):
            ours = False
        except OSError:
            ours = True  # Some network file systems have no locks.
        if not ours:
            raise DFlashError(path, "another conversion is writing it", "Wait for that one to end.")
        file.truncate()
        yield file


def _exists(path: Path) -> DFlashError:
    return DFlashError(path, "it already exists", "Pass --force to replace it.")


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
