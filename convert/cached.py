"""A conversion that is made once, and again only if its file or its inputs have changed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ..formats.errors import DFlashError


class CachedFile:
    """`path`, with a stamp beside it that holds its digest and those of the files it came from."""

    def __init__(self, path: Path, inputs: Sequence[Path] = ()) -> None:
        self.path, self._inputs = path, inputs
        self._stamp = path.with_name(f"{path.name}.sha256")

    def is_sound(self) -> bool:
        """Whether all is as `seal` left it."""
        try:
            return self._stamp.read_bytes() == self._digests()
        except OSError:
            return False

    def seal(self) -> None:
        """Record that the file has just been made."""
        try:
            self._stamp.write_bytes(self._digests())
        except OSError as error:
            cause = f"it cannot be written ({error.strerror})"
            raise DFlashError(self._stamp, cause, "Remove it, or free some space.") from None

    def _digests(self) -> bytes:
        lines = []
        for path in (self.path, *self._inputs):
            with path.open("rb") as file:
                lines.append(hashlib.file_digest(file, "sha256").hexdigest() + "\n")
        return "".join(lines).encode()
