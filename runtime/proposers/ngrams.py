"""An index of where a text's n-grams last stood."""

_KEY_LENGTHS = (16, 8, 4, 2, 1)
LONGEST_MATCH = 24


class NgramIndex:
    """Finds the latest earlier place where the text's last few tokens stood."""

    def __init__(self) -> None:
        self._indexed = 0
        # From an n-gram's hash to the position after it. A collision is only a bad guess.
        self._after: dict[int, int] = {}

    def follow(self, text: list[int]) -> None:
        """Index what the text has gained."""
        for at in range(self._indexed, len(text)):
            tail = tuple(text[max(at - _KEY_LENGTHS[0], 0) : at])
            for length in _KEY_LENGTHS:
                self._after[hash(tail[-length:])] = at
        self._indexed = len(text)

    def find(self, text: list[int], tail: tuple[int, ...]) -> tuple[int, int]:
        """Where the token after the best match of `tail` stands, and that match's length or 0."""
        for length in _KEY_LENGTHS:
            if length <= len(tail) and (at := self._after.get(hash(tail[-length:]))) is not None:
                limit = min(len(tail), at)
                while length < limit and text[at - length - 1] == tail[-length - 1]:
                    length += 1
                return at, length
        return 0, 0
