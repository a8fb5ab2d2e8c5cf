"""The output of `batch`: a line of JSON for each answer, in a file that a later run adds to."""

import json
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ..formats.errors import DFlashError
from ..formats.prompts import TaskPrompt
from ..runtime.results import Result

# What data sets and OpenAI's batches call a line's id.
_ID_KEYS = ("id", "custom_id", "question_id")
_FIX = "Choose another --output, or add --force to replace it."


def answer_line(prompt: TaskPrompt, result: Result, settings: str) -> str:
    """`settings` is a digest of all else that decides the answer."""
    return json.dumps(_question(prompt) | result.to_dict() | {"settings": settings})


def _question(prompt: TaskPrompt) -> dict[str, Any]:
    ids = {key: prompt.others[key] for key in _ID_KEYS if key in prompt.others}
    return ids | {"prompt": prompt.prompt}


class AnswerFile:
    """It holds the answers to the first `count` prompts. Nothing changes before `append`."""

    def __init__(self, path: Path, file: BinaryIO, prompts: Sequence[TaskPrompt], anew: bool):
        self._path, self._file = path, file
        self.count, self._length = 0, 0
        self._settings: set[object] = set()
        if not anew:
            self._read(prompts)

    def require_settings(self, settings: str) -> None:
        """One file must not mix the answers of two models, or of two temperatures."""
        if self._settings - {settings}:
            cause = "its answers are from another target, or from other flags"
            raise DFlashError(self._path, cause, _FIX)

    def append(self, line: str) -> None:
        """It takes the place of any half line that a kill or a full disk has left."""
        data = f"{line}\n".encode()
        with _writing(self._path):
            self._file.truncate(self._length)
            try:
                # Not through the file's buffer, which would try a failed write again as it closes.
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(self._file.fileno(), rest) :]
            except BaseException:
                self._file.truncate(self._length)
                raise
        self.count, self._length = self.count + 1, self._length + len(data)

    def _read(self, prompts: Sequence[TaskPrompt]) -> None:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if number > len(prompts):
                raise DFlashError(self._path, "it has more lines than there are prompts", _FIX)
            opening = json.dumps(_question(prompts[number - 1]))[:-1].encode() + b', "text": '
            if not line.endswith(b"\n") and line.startswith(opening[: len(line)]):
                return
            try:
                record = json.loads(line) if line.startswith(opening) else {}
                self._settings.add(record["settings"])
            except (ValueError, KeyError, TypeError):
                cause = f"its line {number} is not the answer to {prompts[number - 1].origin}"
                raise DFlashError(self._path, cause, _FIX) from None
            self.count, self._length = number, self._length + len(line)


@contextmanager
def open_answers(path: Path, prompts: Sequence[TaskPrompt], anew: bool) -> Iterator[AnswerFile]:
    """With `anew`, what the file holds is dropped when the first answer comes."""
    import fcntl

    is_new = not os.path.lexists(path)
    with _writing(path):
        if not is_new and not stat.S_ISREG(path.stat().st_mode):
            fix = "Name a file, or leave out --output to write to standard output."
            raise DFlashError(path, "this is not a regular file", fix)
        file = path.open("a+b")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DFlashError(path, "another batch is writing it", "Let that one end.") from None
        try:
            yield AnswerFile(path, file, prompts, anew)
        finally:
            if is_new and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Check its folder and the free space, and run the same command again."
        raise DFlashError(path, error.strerror or str(error), fix) from None
