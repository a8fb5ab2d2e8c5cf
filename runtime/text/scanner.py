"""Reading a text that is still arriving, with generators that yield until they have enough."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from .detokenizer import possible_start

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]


class Scanner:
    """What its methods find does not depend on how the text was cut."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def peek(self, marker: str) -> Reading[bool]:
        """Whether `marker` comes next, after any white space."""
        while not (text := self.unread.lstrip()).startswith(marker):
            if self.ended or not marker.startswith(text):
                return False
            yield
        return True

    def skip(self, marker: str) -> Reading[bool]:
        """`peek`, and then go past the marker."""
        if found := (yield from self.peek(marker)):
            self.unread = self.unread.lstrip().removeprefix(marker)
        return found

    def skip_space(self) -> Reading[None]:
        """Go past any white space."""
        while not (self.unread.strip() or self.ended):
            yield
        self.unread = self.unread.lstrip()

    def until(
        self, marker: str, emit: Callable[[str], object], trim: bool = False
    ) -> Reading[bool]:
        """Emit all before `marker`, and go past it. False if the text ends first.

        With `trim`, white space before the marker belongs to it.
        """
        while marker not in self.unread:
            if self.ended:
                yield from self.rest(emit)
                return False
            safe = self.unread[: possible_start(self.unread, (marker,))]
            safe = safe.rstrip() if trim else safe
            emit(safe)
            self.unread = self.unread[len(safe) :]
            yield
        before, _, self.unread = self.unread.partition(marker)
        emit(before.rstrip() if trim else before)
        return True

    def rest(self, emit: Callable[[str], object]) -> Reading[None]:
        """Emit all that is yet to come."""
        while True:
            emit(self.unread)
            self.unread = ""
            if self.ended:
                return
            yield
