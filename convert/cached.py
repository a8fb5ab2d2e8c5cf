"""A conversion that is made once, and again only if its file or its inputs have changed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from platformdirs.unix import Unix

from ..formats.errors import DFlashError
from .conversion import Conversion, Progress, write_files
from .output import OutputError, writing


def cache_folder() -> Path:
    """Under `~/.cache` on every system, where Hugging Face keeps its own."""
    return Unix("dflash-gguf").user_cache_path


class CachedFile:
    """`path`, with a stamp beside it that holds its digest and those of the files it came from."""

    _STAMP = "sha256"

    def __init__(self, path: Path, inputs: Sequence[Path] = ()) -> None:
        self.path, self._inputs = path, inputs
        self._stamp = path.with_name(f"{path.name}.{self._STAMP}")

    def is_sound(self) -> bool:
        """Whether all is as `make` left it."""
        try:
            return self._stamp.read_bytes() == self._state([self.path, *self._inputs])
        except OSError:
            return False

    def make(self, conversion: Conversion, progress: Progress) -> None:
        """Write the file, or wait for another process that is writing it."""
        # Before they are read, since a trainer may save again meanwhile.
        inputs = self._state(self._inputs)
        plans = conversion.plan()
        try:
            with writing(self._stamp, wait=True):
                if not self.is_sound():
                    list(write_files(plans, self.path, force=True, progress=progress))
                    self._stamp.write_bytes(self._state([self.path]) + inputs)
        except OutputError as error:
            fix = "Set XDG_CACHE_HOME to a folder with room for it."
            raise DFlashError(self.path, error.cause, fix) from None

    def _state(self, paths: Sequence[Path]) -> bytes:
        return "".join(f"{self._describe(path)}\n" for path in paths).encode()

    def _describe(self, path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class LargeCachedFile(CachedFile):
    """Goes by sizes and times, since hashing gigabytes would hold up every start."""

    _STAMP = "stamp"

    def _describe(self, path: Path) -> str:
        status = path.stat()
        return f"{status.st_size} {status.st_mtime_ns}"
