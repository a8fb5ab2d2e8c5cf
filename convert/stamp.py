"""The record beside a cached file: which converter made it, and from which bytes."""

import hashlib
import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from ..formats.cache import sample_of, status_of

_PACKAGE = Path(__file__).parents[1]
# All that a conversion runs, so that no change to it needs declaring.
_CODE = (
    "convert/**/*.py",
    "formats/**/*.py",
    "validate/**/*.py",
    "cython_ext/quantize*.so",
    "cython_ext/lib/*ggml-base.*",
)


class Seen(NamedTuple):
    """A file's bytes, and two quick signs of whether they can have changed."""

    status: str
    sample: str
    digest: str


def see(paths: Iterable[Path]) -> dict[str, Seen]:
    """Reads all of each file."""
    return {str(path): Seen(status_of(path), sample_of(path), _digest(path)) for path in paths}


def write_stamp(stamp: Path, files: dict[str, Seen]) -> None:
    """Record `files` under this converter's name."""
    stamp.write_text(f"{converter_digest()}\n{json.dumps(files)}", "ascii")


def stamp_holds(stamp: Path, present: Collection[Path], *, complete: bool) -> bool:
    """Whether this converter wrote `stamp`, about every file of `present` as it is now.

    If `complete`, none of its other files may have gone. Only a touched file is read whole.
    """
    try:
        converter, _, text = stamp.read_text("ascii").partition("\n")
        if converter != converter_digest():
            return False
        recorded = {name: Seen(*seen) for name, seen in json.loads(text).items()}
        if not set(map(str, present)) <= set(recorded):
            return False
        paths = [path for path in map(Path, recorded) if complete or path.exists()]
        if any(sample_of(path) != recorded[str(path)].sample for path in paths):
            return False
        touched = see(path for path in paths if status_of(path) != recorded[str(path)].status)
    except (OSError, ValueError):
        return False
    if any(seen.digest != recorded[name].digest for name, seen in touched.items()):
        return False
    if touched:
        with suppress(OSError):  # The cache may be read-only.
            write_stamp(stamp, recorded | touched)
    return True


@cache
def converter_digest() -> str:
    """Changes with our code, and with the libraries that quantise."""
    files = sorted(path for pattern in _CODE for path in _PACKAGE.glob(pattern))
    versions = [found.version for found in distributions(name="gguf")]
    return xxh3_128(" ".join([*map(_digest, files), *versions]).encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()
