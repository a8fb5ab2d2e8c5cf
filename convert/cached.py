"""A conversion that is made once, and again if its file, its inputs or the converter change."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..formats.cache import status_of
from ..formats.errors import DFlashError, StrPath
from ..formats.files import user_path
from ..formats.gguf.splits import split_names
from ..formats.hub.model_ref import ModelRef
from ..formats.hub.resolve import local_checkpoint, resolve_gguf
from .conversion import Conversion, Progress, write_files
from .output import OutputError, writing
from .permissions import permitted_mode
from .stamp import see, stamp_holds, write_stamp


@dataclass(frozen=True)
class CachedFile:
    """The GGUF at `path`, of the checkpoint `source`. `target` is the GGUF that a draft is for."""

    path: Path
    source: StrPath
    target: StrPath | None = None

    @cached_property
    def target_path(self) -> Path | None:
        """The target as the engine will load it, downloaded if need be."""
        return None if self.target is None else resolve_gguf(self.target)

    def is_sound(self) -> bool:
        """Whether converting again would give the same file. The hub is not asked about `source`.

        Either way, the file is made as private as its inputs have become.
        """
        if not os.path.isfile(self.path):  # noqa: PTH113
            return False
        sources, targets = self._source_files(), self._target_files()
        self._restrict([*sources, *targets])
        # A commit on the hub stays what it was, even if its files are cleared away to make room.
        complete = os.path.exists(user_path(self.source))  # noqa: PTH110
        present = [_pinned(self.path), *sources, *targets]
        return stamp_holds(self._stamp, present, complete=complete)

    def make(self, conversion: Conversion, progress: Progress) -> None:
        """Write the file, or wait for another process that is writing it.

        An older file stays until the new one is whole.
        """
        # A trainer may save again at any time. What is on the hub arrives only with the plan.
        before = None if ModelRef.parse(self.source) else self._statuses()
        [plan] = conversion.plan()
        before = before or self._statuses()
        try:
            with writing(self._stamp, wait=True):
                if self.is_sound():
                    return
                list(write_files([plan], self.path, force=True, progress=progress))
                # An index may give a shard any name.
                read = _readable(tensor.weight.path for tensor in plan.tensors)
                inputs = {*self._statuses(), *read}
                self._stamp.touch()
                self._restrict(inputs)
                seen = see([_pinned(self.path), *inputs])
                if self._statuses() == before:
                    write_stamp(self._stamp, seen)
        except OutputError as error:
            fix = "Set XDG_CACHE_HOME to a folder with room for it."
            raise DFlashError(self.path, error.cause, fix) from None

    @contextmanager
    def offering_the_old_file(self) -> Iterator[None]:
        """If it cannot be made again, say where it is. Only the user knows whether it will do."""
        try:
            yield
        except DFlashError as error:
            if not os.path.isfile(self.path):  # noqa: PTH113
                raise
            old = f"To use its earlier conversion, which may be out of date, give {self.path}"
            raise type(error)(error.subject, error.cause, f"{error.fix} {old}") from None

    @property
    def _stamp(self) -> Path:
        return self.path.with_name(f"{self.path.name}.stamp")

    def _source_files(self) -> list[Path]:
        location = local_checkpoint(self.source)
        return _readable(location.converted_files()) if location else []

    def _target_files(self) -> list[Path]:
        if not (first := self.target_path):
            return []
        return _readable([first, *map(first.with_name, split_names(first.name))])

    def _statuses(self) -> dict[Path, str]:
        return {path: status_of(path) for path in (*self._source_files(), *self._target_files())}

    def _restrict(self, inputs: Iterable[Path]) -> None:
        with suppress(OSError):  # The cache may be read-only, or another user's.
            permitted = permitted_mode(inputs, self.path)
            for path in (self.path, self._stamp):
                if (mode := path.stat().st_mode & 0o666) & ~permitted:
                    path.chmod(mode & permitted)


def _readable(paths: Iterable[Path]) -> list[Path]:
    return [_pinned(path) for path in set(paths) if os.access(path, os.R_OK) and path.is_file()]


def _pinned(path: Path) -> Path:
    """One name from any working directory. A link keeps its own, which is what a reader opens."""
    return path.parent.resolve() / path.name
