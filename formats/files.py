"""Opening a downloaded file, and recognising what a failed download leaves in its place."""

import os
import stat
from pathlib import Path

from .errors import DFlashError, StrPath


def user_path(name: StrPath) -> Path:
    """A path as the user meant it. Shells leave the tilde in `--flag=~/x`, as Python does."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser can raise)


def read_start(path: Path, size: int) -> bytes:
    """Up to `size` bytes of a regular file."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise DFlashError(path, "this is not a regular file", "Check the path.")
        with path.open("rb") as file:
            return file.read(size)
    except FileNotFoundError:
        if os.path.lexists(path):
            fix = "Copy a cached model with its links followed (cp -rL), or download it again."
            raise DFlashError(path, "this is a broken link", fix) from None
        raise DFlashError(path, "no such file", "Check the path.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise DFlashError(path, cause, "Check the path and its permissions.") from None


def explain_placeholder(start: bytes) -> tuple[str, str] | None:
    """The cause and the fix, if a file that opens with `start` only stands in for the real one."""
    text = start[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model", "Run `git lfs pull` in its repository."
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        fix = "Download the file itself (a /resolve/ link), logged in if the model is gated."
        return "this is an HTML page saved in place of the model", fix
    if start and not any(start[:64]):
        return "the file starts with zeros, as an unfinished download does", "Download it again."
    return None
