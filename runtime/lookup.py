"""Guessing that the text repeats itself."""

from collections.abc import Sequence

_KEY_LENGTHS = (4, 2, 1)
TAIL = max(_KEY_LENGTHS)
_LONGEST_MATCH = 12


class Lookup:
    """Finds the latest earlier place where the text's last few tokens stood."""

    def __init__(self) -> None:
        self.text: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}

    def add(self, tokens: Sequence[int]) -> None:
        """Extend the text."""
        text = self.text
        for token in tokens:
            for length in _KEY_LENGTHS:
                self._after[tuple(text[-length:])] = len(text)
            text.append(token)

    def find(self, tail: tuple[int, ...]) -> tuple[int, int]:
        """Where the token after the best match of `tail` stands, and that match's length or 0."""
        text = self.text
        for length in _KEY_LENGTHS:
            if length <= len(tail) and (at := self._after.get(tail[-length:])) is not None:
                limit = min(len(tail), at)
                while length < limit and text[at - length - 1] == tail[-length - 1]:
                    length += 1
                return at, length
        return 0, 0

    def find_end(self) -> tuple[int, int]:
        """`find` for the end of the text."""
        return self.find(tuple(self.text[-_LONGEST_MATCH:]))
