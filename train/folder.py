"""The output folder: a checkpoint, and beside it all that training needs to go on.

DIR/config.json, model.safetensors     the best draft so far
DIR/training/run.json                  what is being trained, and the time that has been spent
DIR/training/trainer.safetensors       the latest weights, and the optimiser's state
DIR/training/shards/N.safetensors      the recording
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from ..convert.output import OutputError, staged
from ..formats.errors import DFlashError
from ..formats.layout import CONFIG_FILE
from ..formats.text import read_json

FORMAT_VERSION = 1

_STATE = "training"
_BEFORE_A_RUN = (".lock", ".run.json.lock", ".run.json.partial")
_OTHER_OUTPUT = "Choose another --output."


@dataclass
class Run:
    """`run.json`."""

    # The draft's config, and a digest or value for each input that must stay the same.
    config: dict[str, Any]
    inputs: dict[str, str]
    format_version: int = FORMAT_VERSION
    # In all, and of that on recording.
    seconds: float = 0.0
    recording_seconds: float = 0.0
    # The budget that training last set out for, in seconds, and when it did.
    budget: float = 0.0
    leg_start: float = 0.0
    # The last budget that it has used up.
    finished_budget: float = 0.0
    # On the held-out answers: of the draft that training started from, and of the checkpoint.
    start_tokens_per_round: float | None = None
    tokens_per_round: float | None = None


class Folder:
    """It also keeps the clock, which goes on from the time that earlier runs spent."""

    def __init__(self, path: Path, run: Run) -> None:
        self.path, self.run = path, run
        self.config_path, self.weights_path = path / CONFIG_FILE, path / "model.safetensors"
        self.gguf_path = path / "draft.gguf"
        self.run_path = _run_path(path)
        self.state_path = path / _STATE / "trainer.safetensors"
        self._shards = path / _STATE / "shards"
        self._zero = time.monotonic() - run.seconds

    @property
    def seconds(self) -> float:
        """The part of the budget that is spent."""
        return time.monotonic() - self._zero

    @property
    def has_checkpoint(self) -> bool:
        """Whether a draft has been written."""
        return self.config_path.exists() and self.weights_path.exists()

    def shards(self) -> list[Path]:
        """In the order of their recording."""
        return sorted(self._shards.glob("[0-9]" * 6 + ".safetensors"))

    def add_shard(self, data: bytes) -> None:
        """After the last."""
        number = max((int(path.stem) for path in self.shards()), default=0) + 1
        self.write(self._shards / f"{number:06}.safetensors", data)

    def write(self, path: Path, data: bytes) -> None:
        """The file appears whole or not at all, and the time spent on it is saved too."""
        # This goes first, since it marks the folder as a training's.
        self.save_run()
        _write(path, data)

    def save_run(self) -> None:
        """Write `run.json`."""
        self.run.seconds = self.seconds
        _write(self.run_path, json.dumps(asdict(self.run), indent=2).encode())
        # It keeps the recording out of what git and `hf upload` publish.
        if not (ignored := self.path / ".gitignore").exists():
            _write(ignored, f"/{_STATE}/\n".encode())


def _write(path: Path, data: bytes) -> None:
    try:
        with staged(path, force=True) as file:
            file.write(data)
    except OutputError as error:
        fix = "Free some space or mend its permissions, and run the same command again."
        raise DFlashError(path, error.cause, fix) from None


@contextmanager
def opened(path: Path) -> Iterator[Run | None]:
    """Lock a folder that is new, empty or a training's, and give the run that it holds."""
    state = path / _STATE
    try:
        is_new = not os.path.lexists(path)
        if not (is_new or _run_path(path).exists() or _is_unused(path)):
            cause = "it holds files that this command did not write"
            raise DFlashError(path, cause, "Choose a new or empty folder as --output.")
        path.mkdir(parents=True, exist_ok=True)
        # The recording holds the user's prompts.
        state.mkdir(mode=0o700, exist_ok=True)
        lock = FileLock(state / ".lock", blocking=False)
        lock.acquire()
    except Timeout:
        raise DFlashError(path, "another training is using it", "Wait for that to end.") from None
    except OSError as error:
        raise DFlashError(path, f"it cannot be written ({error.strerror})", _OTHER_OUTPUT) from None
    try:
        yield _read_run(_run_path(path))
    finally:
        if not _run_path(path).exists() and _is_unused(path):
            # It was refused before it began, and leaves nothing behind.
            with suppress(OSError):
                for name in _BEFORE_A_RUN:
                    (state / name).unlink(missing_ok=True)
                state.rmdir()
                if is_new:
                    path.rmdir()
        lock.release()


def _run_path(folder: Path) -> Path:
    return folder / _STATE / "run.json"


def _is_unused(folder: Path) -> bool:
    """Whether it holds only what a training that was killed at its start would leave."""
    state = folder / _STATE
    if not folder.is_dir() or any(path != state for path in folder.iterdir()):
        return False
    return not state.exists() or all(path.name in _BEFORE_A_RUN for path in state.iterdir())


def _read_run(path: Path) -> Run | None:
    if not path.exists():
        return None
    stored = read_json(path)
    if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise DFlashError(path, "a later release wrote it", "Upgrade dflash-gguf.")
    try:
        return TypeAdapter(Run).validate_python(stored)
    except ValidationError:
        raise DFlashError(path, "it is not a training's record", _OTHER_OUTPUT) from None
