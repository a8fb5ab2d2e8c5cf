"""Turn token bytes into text that is safe to show as it arrives."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Decodes UTF-8 and ends just before the first stop string to be completed.

    The joined text does not depend on how the bytes were cut. Invalid bytes become U+FFFD.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        # The stop string that ended the text.
        self.stopped: str | None = None

    def push(self, piece: bytes) -> str:
        """Take the next bytes; return the text that can no longer be part of a stop string."""
        return self._release(piece, final=False)

    def flush(self) -> str:
        """Return what is still held back, when no more bytes will come."""
        return self._release(b"", final=True)

    def resume(self) -> str:
        """Go on as if the stop string that it has just found were ordinary text."""
        first, self._held, self.stopped = self._held[0], self._held[1:], None
        return first + self._release(b"", final=False)

    def _release(self, piece: bytes, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(piece, final)
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            _, cut, self.stopped = min(found)
        else:
            cut = len(text) if final else possible_start(text, self._stops)
        self._held = text[cut:]
        return text[:cut]


def possible_start(text: str, strings: Sequence[str]) -> int:
    """Where the longest tail of `text` starts that is the beginning of one of `strings`."""
    longest = max(map(len, strings), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        tail = text[start:]
        if any(string.startswith(tail) for string in strings):
            return start
    return len(text)
