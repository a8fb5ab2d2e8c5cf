"""Text that a user hands over in a file or through a pipe."""

import contextlib
import errno
import os
import select
import sys

from ..formats.errors import DFlashError
from ..formats.files import user_path
from ..formats.prompts import TaskPrompt, parse_prompts
from ..formats.text import MAX_INPUT_BYTES, decode_text, parse_json_value
from .terminal import note

STDIN = "-"
_STDIN_NAMES = (STDIN, "/dev/stdin", "/dev/fd/0")
_QUIET_SECONDS = 3


def is_piped() -> bool:
    """Whether standard input is there, and is not a terminal."""
    return sys.stdin is not None and not sys.stdin.isatty()


def claims_stdin(files: dict[str, str | None]) -> bool:
    """Whether one of the options in `files` names standard input. Only one may."""
    readers = [option for option, name in files.items() if name in _STDIN_NAMES]
    if len(readers) > 1:
        cause = f"both {readers[0]} and {readers[1]} would read it"
        raise DFlashError("standard input", cause, "Put one of them in a file.")
    return bool(readers)


def read_piped(*, keep_line_ends: bool) -> str:
    """All the text on standard input, which may be none. A terminal is not read."""
    if not is_piped():
        return ""
    # A parent process may leave a pipe open that it never writes to.
    with contextlib.suppress(OSError):
        if not select.select([sys.stdin], [], [], _QUIET_SECONDS)[0]:
            note("[waiting for standard input; if no text is to come, add < /dev/null]")
    return _read_text(STDIN, keep_line_ends)


def read_input(name: str, *, keep_line_ends: bool = False) -> str:
    """The text of a file, a named pipe or, for `-`, standard input. Blank text is an error."""
    text = _read_text(name, keep_line_ends)
    if not text.strip():
        raise DFlashError(_subject(name), "it is empty", "Give some text.")
    return text


def read_json_input(name: str) -> object:
    """`read_input`, parsed."""
    return parse_json_value(read_input(name).encode(), _subject(name))


def read_prompts(name: str) -> list[TaskPrompt]:
    """`read_input`, as a file of prompts."""
    return parse_prompts(read_input(name), _subject(name))


def _subject(name: str) -> str:
    return "standard input" if name == STDIN else name


def _read_text(name: str, keep_line_ends: bool) -> str:
    subject = _subject(name)
    try:
        if name in _STDIN_NAMES:
            data = _read_stdin()
        else:
            with user_path(name).open("rb") as file:
                data = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise DFlashError(subject, error.strerror or str(error), "Check the path.") from None
    if len(data) > MAX_INPUT_BYTES:
        raise DFlashError(subject, f"it is over {MAX_INPUT_BYTES >> 20} MiB", "Give less text.")
    return decode_text(data, subject, keep_line_ends=keep_line_ends)


def _read_stdin() -> bytes:
    if sys.stdin is None:
        return b""
    # From a non-blocking pipe, `read` would return only what has come so far.
    with contextlib.suppress(OSError):
        os.set_blocking(sys.stdin.fileno(), True)
    try:
        return sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        # nohup closes it by opening it for writing only.
        if error.errno == errno.EBADF:
            return b""
        raise
