"""Our cache's folder, and quick signs of whether a file is still the one that an entry is about."""

from pathlib import Path

from platformdirs.unix import Unix
from xxhash import xxh3_128

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def cache_folder() -> Path:
    """Under `~/.cache` on every system, where Hugging Face keeps its own."""
    return Unix("dflash-gguf").user_cache_path


def status_of(path: Path) -> str:
    """Unlike the time of modification, that of the last change cannot be put back."""
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def sample_of(path: Path) -> str:
    """A digest of its size and of a few pieces. Read-only images keep no time of change."""
    size = path.stat().st_size
    digest = xxh3_128(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
