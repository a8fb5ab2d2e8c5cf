"""Cutting a text into pieces, and naming each by all that its bytes depend on."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from hashlib import blake2b

import numpy as np

from ..slots import BLOCK
from .folder import FORMAT_VERSION


class Names:
    """The file names for a text of `tokens`, which may grow.

    Cuts fall where one caller may reuse another's text in memory: after each block, and after each
    mark. A name is a digest of the `model`, the `salt` and every token up to the piece's end, so
    texts with one opening share its files, and a file is found only by whoever has its whole text.
    """

    def __init__(
        self, model: bytes, salt: str, tokens: list[int], is_mark: Callable[[int], bool]
    ) -> None:
        self._tokens, self._is_mark = tokens, is_mark
        self._cuts, self._scanned = [0], 0
        root = _digest(FORMAT_VERSION.to_bytes(4, "little") + model)
        # For each cut, that of the text before it.
        self._digests = [_digest(root + salt.encode(errors="surrogatepass"))]

    def cuts(self, start: int, end: int) -> list[int]:
        """Those after `start`, up to and including `end`."""
        self._scan(end)
        return self._cuts[bisect_right(self._cuts, start) : bisect_right(self._cuts, end)]

    def start_of(self, end: int) -> int:
        """Where the piece that has this `end` starts: at the last cut before it."""
        return self._cuts[self._cut_before(end)]

    def name(self, end: int, kind: bytes) -> str:
        """That of the file of this `kind` for the first `end` tokens."""
        text = self._extended(self._cut_before(end), end)
        return f"{end}-{_digest(text + kind).hex()}"

    def _cut_before(self, end: int) -> int:
        self._scan(end)
        return bisect_left(self._cuts, end) - 1

    def _scan(self, end: int) -> None:
        for length in range(self._scanned + 1, end + 1):
            if length % BLOCK == 0 or self._is_mark(self._tokens[length - 1]):
                self._digests.append(self._extended(-1, length))
                self._cuts.append(length)
            self._scanned = length

    def _extended(self, cut: int, end: int) -> bytes:
        tokens = np.array(self._tokens[self._cuts[cut] : end], "<i4")
        return _digest(self._digests[cut] + tokens.tobytes())


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=20).digest()
