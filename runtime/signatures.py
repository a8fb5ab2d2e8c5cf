"""Giving a public function the signature of the dataclass that holds its arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Concatenate, ParamSpec, TypeVar, get_args, get_origin

P = ParamSpec("P")
Owner = TypeVar("Owner")
Arguments = TypeVar("Arguments")
R = TypeVar("R")


def takes_fields_of(
    kind: Callable[P, Arguments],
) -> Callable[[Callable[[Owner, Arguments], R]], Callable[Concatenate[Owner, P], R]]:
    """Give a method the signature of the dataclass `kind`. It receives an instance of that."""

    def decorate(method: Callable[[Owner, Arguments], R]) -> Callable[Concatenate[Owner, P], R]:
        @functools.wraps(method)
        def call(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> R:
            return method(self, kind(*args, **kwargs))

        _show_fields(call, kind)
        return call

    return decorate


def takes_only_fields_of(
    kind: Callable[P, Arguments],
) -> Callable[[Callable[[Arguments], R]], Callable[P, R]]:
    """`takes_fields_of` for a function."""

    def decorate(function: Callable[[Arguments], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(kind(*args, **kwargs))

        _show_fields(call, kind)
        return call

    return decorate


def _show_fields(call: Callable[..., object], kind: Callable[..., object]) -> None:
    """In the signature of `call`, the fields take the place of its last parameter."""
    own = inspect.signature(call)
    shown = list(own.parameters.values())[:-1]
    for parameter in inspect.signature(kind).parameters.values():
        shown.append(parameter.replace(annotation=_without_checks(parameter.annotation)))
    call.__dict__["__signature__"] = own.replace(parameters=shown)


def _without_checks(annotation: object) -> object:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
