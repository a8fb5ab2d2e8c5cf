"""Typed, range-checked reading of a checkpoint's JSON configuration."""

import copy
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from .. import limits
from ..errors import DFlashError

# What a GGUF's f32 holds without becoming zero or infinite.
SMALLEST, LARGEST = 1e-30, 1e30

T = TypeVar("T")


class _Scope(NamedTuple):
    """One JSON object. `place` is the keys that lead to it, and None for values of our own."""

    values: Mapping[str, object]
    place: tuple[str, ...] | None = None


class Config:
    """Keys sought in several JSON objects in turn. A null counts as absent.

    A getter without a default stops the conversion when its key is absent.
    """

    def __init__(self, path: Path, values: Mapping[str, object]):
        self.path = path
        self._scopes: tuple[_Scope, ...] = (_Scope(values, ()),)
        # These two are shared with every view that is derived from this one.
        self._read: set[tuple[tuple[str, ...] | None, str]] = set()
        # By field of `Overrides`: why the value that was used for it may be wrong.
        self.doubts: dict[str, str] = {}

    def _view(self, *scopes: _Scope) -> "Config":
        view = copy.copy(self)
        view._scopes = scopes
        return view

    def _mark_read(self, *keys: str) -> None:
        self._read.update((scope.place, key) for scope in self._scopes for key in keys)

    def _holder(self, key: str) -> _Scope | None:
        return next((scope for scope in self._scopes if scope.values.get(key) is not None), None)

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    def raw(self, key: str) -> object:
        """The first value of `key`, unchecked, or None."""
        self._mark_read(key)
        holder = self._holder(key)
        return holder.values[key] if holder else None

    def is_null(self, key: str) -> bool:
        """Whether `key` is written out as null, which for a few keys differs from absent."""
        return key not in self and any(key in scope.values for scope in self._scopes)

    def section(self, *keys: str) -> "Config":
        """Only the objects under `keys`; absent ones are empty."""
        scopes = []
        for key in keys:
            value = self.raw(key)
            if isinstance(value, dict) and (holder := self._holder(key)):
                scopes.append(_Scope(value, (*(holder.place or ()), key)))
            elif value is not None:
                raise self._wrong(key, "an object")
        return self._view(*scopes)

    def objects(self, key: str) -> list["Config"]:
        """The objects in the list under `key`, none if it is absent."""
        items = self.raw(key) or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self._wrong(key, "a list of objects")
        return [Config(self.path, item) for item in items]

    def over(self, other: "Config") -> "Config":
        """These keys first, then those of `other`."""
        return self._view(*self._scopes, *other._scopes)

    def with_values(self, /, **values: object) -> "Config":
        """`values` before these keys."""
        return self._view(_Scope(values), *self._scopes)

    def with_defaults(self, **values: object) -> "Config":
        """`values` after these keys."""
        return self._view(*self._scopes, _Scope(values))

    def without(self, *keys: str) -> "Config":
        """As if none of `keys` stood anywhere, however deep. They count as read."""

        def strip(scope: Mapping[str, object]) -> dict[str, object]:
            kept = ((key, value) for key, value in scope.items() if key not in keys)
            return {key: strip(value) if isinstance(value, dict) else value for key, value in kept}

        self._mark_read(*keys)
        return self._view(*(_Scope(strip(scope.values), scope.place) for scope in self._scopes))

    def spelling(self, *keys: str) -> str:
        """Of several names for one setting, the one that stands in the earliest object."""
        self._mark_read(*keys)
        found = (key for values, _ in self._scopes for key in keys if values.get(key) is not None)
        return next(found, keys[0])

    def names(self) -> list[str]:
        """The keys that hold a value."""
        return sorted({key for _, key in self._stated()})

    def unread(self) -> list[str]:
        """Those of them that were never asked for in the object where they stand."""
        return sorted({key for _, key in self._stated() - self._read})

    def _stated(self) -> set[tuple[tuple[str, ...] | None, str]]:
        return {
            (place, key)
            for values, place in self._scopes
            for key, value in values.items()
            if value is not None
        }

    def integer(
        self, key: str, default: int | None = None, *, low: int = 1, high: int = limits.POSITIONS
    ) -> int:
        """A whole number from `low` to `high`."""
        value = _whole(self._require(key, default))
        if value is None or not low <= value <= high:
            raise self._wrong(key, f"a whole number from {low} to {high}")
        return value

    def integers(self, key: str, *, low: int = 0) -> tuple[int, ...]:
        """A list of whole numbers, none below `low`."""
        wanted = f"a list of 1 to {limits.LAYERS} whole numbers, none below {low}"
        items = self._require(key, None)
        if not isinstance(items, list) or not 0 < len(items) <= limits.LAYERS:
            raise self._wrong(key, wanted)
        values = tuple(
            n for n in map(_whole, items) if n is not None and low <= n <= limits.POSITIONS
        )
        if len(values) < len(items):
            raise self._wrong(key, wanted)
        return values

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        """A positive finite number, or 0 too if `zero`."""
        value = self._require(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self._wrong(key, "a number")
        if not (SMALLEST <= value <= LARGEST or (zero and value == 0)):
            raise self._wrong(key, "a positive, finite number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        """True or false."""
        value = self._require(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        """A string."""
        value = self._require(key, default)
        if not isinstance(value, str):
            raise self._wrong(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        """A list of strings, empty if absent."""
        value = self._require(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self._wrong(key, "a list of strings")
        return value

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        """What `options` holds for the key's string, in either case."""
        name = self.text(key, default)
        if name.lower() not in options:
            raise self.unsupported(f"{key} {reprlib.repr(name)}", options)
        return options[name.lower()]

    def error(self, cause: str, fix: str = "Correct the config.") -> DFlashError:
        """An error that names this file."""
        return DFlashError(self.path, cause, fix)

    def unsupported(self, what: str, known: Collection[str] = ()) -> DFlashError:
        """A refusal by name."""
        fix = f"Supported: {', '.join(known)}." if known else "Use a draft of a supported family."
        return self.error(f"{what} is not supported", fix)

    def _require(self, key: str, default: object) -> object:
        value = self.raw(key)
        if value is None and default is None:
            raise self.error(f"{key} is missing", "Add the value that the model was trained with.")
        return default if value is None else value

    def _wrong(self, key: str, wanted: str) -> DFlashError:
        return self.error(f"{key} is {reprlib.repr(self.raw(key))}, but must be {wanted}")


def _whole(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) else None
