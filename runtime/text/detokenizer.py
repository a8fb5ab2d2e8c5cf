"""Turn token bytes into text that is safe to show as it arrives."""

import codecs
from collections.abc import Sequence

from ...formats.errors import DFlashError


class Detokenizer:
    """Decodes UTF-8 and ends just before the first stop string to be completed.

    The joined text does not depend on how the bytes were cut. Invalid bytes become U+FFFD.
    """

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = (stops,) if isinstance(stops, str) else tuple(stops)
        for stop in self._stops:
            if not isinstance(stop, str) or not stop:
                raise DFlashError("stop", f"{stop!r} cannot end a text", "Give non-empty strings.")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def push(self, piece: bytes) -> str:
        """Take the next bytes; return the text that can no longer be part of a stop string."""
        return self._release(piece, final=False)

    def flush(self) -> str:
        """Return what is still held back, when no more bytes will come."""
        return self._release(b"", final=True)

    def _release(self, piece: bytes, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(piece, final)
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            self.stopped = True
            _, cut = min(spans)
        else:
            cut = len(text) if final else self._possible_stop(text)
        self._held = text[cut:]
        return text[:cut]

    def _possible_stop(self, text: str) -> int:
        """Where the longest tail that begins a stop string starts."""
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
