"""Turning bad arguments and native failures into `DFlashError`."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real

from ..formats.errors import DFlashError, StrPath

MAX_POSITION = 1 << 30


def check_whole(name: str, value: object, low: int, high: int) -> None:
    """Require an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise DFlashError(name, f"it is {value!r}", f"Give a whole number from {low} to {high}.")


def check_number(name: str, value: object, low: float, high: float) -> None:
    """Require a number from `low` to `high`, which NaN never is."""
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise DFlashError(name, f"it is {value!r}", f"Give a number from {low:g} to {high:g}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Require one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise DFlashError(name, f"it is {value!r}", f"Choose from: {', '.join(choices)}.")


def checked_tokens(name: str, tokens: Iterable[object], vocab_size: int) -> list[int]:
    """`tokens` as plain integers, all inside the vocabulary."""
    checked = []
    for token in tokens:
        check_whole(name, token, 0, vocab_size - 1)
        assert isinstance(token, Integral)
        checked.append(int(token))
    return checked


@contextmanager
def native_errors(path: StrPath, doing: str, fix: str) -> Iterator[None]:
    """Report what libllama or ggml refuses as a fault of the file at `path`."""
    try:
        yield
    except MemoryError:
        advice = "Lower --context or --draft-context, or use smaller files."
        raise DFlashError(path, f"memory ran out while {doing}", advice) from None
    except (RuntimeError, ValueError, IndexError, OSError) as error:
        raise DFlashError(path, f"{doing} failed: {error}", fix) from error
