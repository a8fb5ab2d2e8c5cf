"""Text that a user hands over in a file or through a pipe."""

import os
import select
import sys

from ..formats.errors import DFlashError
from ..formats.files import user_path
from ..formats.text import decode_text, parse_json_value

STDIN = "-"
_MAX_BYTES = 64 << 20


def is_piped() -> bool:
    """Whether standard input is there, and is not a terminal."""
    return sys.stdin is not None and not sys.stdin.isatty()


def has_unread_input() -> bool:
    """Whether a file or pipe on standard input holds, or may yet get, some bytes. Takes none."""
    if not is_piped():
        return False
    stream = sys.stdin.buffer
    if stream.seekable():
        at = stream.tell()
        end = stream.seek(0, os.SEEK_END)
        stream.seek(at)
        return end > at
    import fcntl
    import termios

    # A pipe or a socket is at its end when it is readable and holds no bytes.
    readable, _, _ = select.select([stream], [], [], 0)
    return not readable or any(fcntl.ioctl(stream, termios.FIONREAD, bytes(4)))


def read_input(name: str, *, keep_line_ends: bool = False) -> str:
    """The text of a file, a named pipe or, for `-`, standard input. Blank text is an error."""
    subject = "standard input" if name == STDIN else name
    try:
        if name in (STDIN, "/dev/stdin"):
            data = sys.stdin.buffer.read(_MAX_BYTES + 1) if sys.stdin else b""
        else:
            with user_path(name).open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise DFlashError(subject, error.strerror or str(error), "Check the path.") from None
    if len(data) > _MAX_BYTES:
        raise DFlashError(subject, f"it is over {_MAX_BYTES >> 20} MiB", "Give less text.")
    text = decode_text(data, subject, keep_line_ends=keep_line_ends)
    if not text.strip():
        raise DFlashError(subject, "it is empty", "Give some text.")
    return text


def read_json_input(name: str) -> object:
    """`read_input`, parsed."""
    return parse_json_value(read_input(name).encode(), name)
