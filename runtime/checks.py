"""Turning bad arguments and native failures into `DFlashError`."""

import json
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from types import UnionType
from typing import cast

import numpy as np

from ..formats.errors import DFlashError, NativeError, StrPath

MAX_POSITION = 1 << 30


def check_whole(name: str, value: object, low: int, high: int) -> None:
    """Require an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise DFlashError(name, f"it is {value!r}", f"Give a whole number from {low} to {high}.")


def check_number(name: str, value: object, low: float, high: float) -> None:
    """Require a number from `low` to `high`, which NaN never is."""
    if not isinstance(value, Real) or not low <= cast(float, value) <= high:
        raise DFlashError(name, f"it is {value!r}", f"Give a number from {low:g} to {high:g}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Require one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise DFlashError(name, f"it is {value!r}", f"Choose from: {', '.join(choices)}.")


def check_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """Require an instance of `kind`, which `wanted` puts in words."""
    if not isinstance(value, kind):
        raise DFlashError(name, f"it is {reprlib.repr(value)}", f"Give {wanted}.")


def check_json(name: StrPath, value: object, fix: str) -> None:
    """Require plain data, whose text is valid Unicode."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise DFlashError(name, "the text is not valid Unicode", fix) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise DFlashError(name, f"expected plain JSON data ({error})", fix) from None


def checked_list(name: str, items: object, wanted: str) -> list[object]:
    """The items of a sequence or an array."""
    if isinstance(items, np.ndarray):
        items = items.tolist()
    if isinstance(items, str | bytes) or not isinstance(items, Sequence):
        raise DFlashError(name, f"it is of type {type(items).__name__}", f"Give {wanted}.")
    return list(items)


def checked_tokens(name: str, tokens: object, vocab_size: int) -> list[int]:
    """`tokens` as plain integers, all inside the vocabulary."""
    checked = []
    for token in checked_list(name, tokens, "a list of token ids"):
        check_whole(name, token, 0, vocab_size - 1)
        assert isinstance(token, Integral)
        checked.append(int(token))
    return checked


# What the Cython modules raise when libllama or ggml refuses. Any other is our own mistake.
NATIVE_ERRORS = (NativeError, MemoryError)
RUNNING_FIX = "Try --kernels ggml or another file."
# How ggml's back ends say it.
_NO_MEMORY = re.compile(
    r"out of memory|(failed|unable) to allocate|memory allocation .*failed", re.I
)


def native_failure(error: Exception, path: StrPath, doing: str, fix: str) -> DFlashError:
    """One of `NATIVE_ERRORS` as a fault of the file at `path`."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        advice = (
            "Lower --context or --draft-context, or on a GPU --gpu-layers; or use smaller files."
        )
        return DFlashError(path, f"memory ran out while {doing}", advice)
    return DFlashError(path, f"{doing} failed: {error}", fix)


@contextmanager
def native_errors(path: StrPath, doing: str, fix: str, *also: type[Exception]) -> Iterator[None]:
    """Raise `native_failure` for what native code or the system refuses inside, and for `also`."""
    kinds: tuple[type[Exception], ...] = (*NATIVE_ERRORS, OSError, *also)
    try:
        yield
    except kinds as error:
        raise native_failure(error, path, doing, fix) from error
