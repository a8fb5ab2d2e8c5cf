"""The part of the vocabulary that a draft scores when the whole head would cost too much."""

import numpy as np
from numpy.typing import NDArray


class Shortlist:
    """The head's leading rows, and the text's latest other tokens.

    BPE numbers its tokens from frequent to rare, so the leading rows cover most text.
    """

    EXTRA_ROWS = 128
    # Past this share of tokens missed, as in a script with high ids, the whole head pays.
    _MAX_MISSES = 0.15

    def __init__(self, vocab_size: int) -> None:
        self.head_rows = max(vocab_size // 4 // 64 * 64, 8192)
        self._saves = vocab_size > 2 * self.head_rows
        self._recent: dict[int, None] = {}
        self._misses = 0.0
        self._covered = 0

    @property
    def useful(self) -> bool:
        """Whether to score the list instead of the whole head."""
        return self._saves and self._misses < self._MAX_MISSES

    @property
    def extra(self) -> list[int]:
        """The listed tokens that lie past the leading rows."""
        return list(self._recent)

    def ids(self, all_ids: NDArray[np.int32]) -> NDArray[np.int32]:
        """Those of the listed tokens. `all_ids` counts through the vocabulary."""
        return np.concatenate([all_ids[: self.head_rows], np.array(self.extra, np.int32)])

    def follow(self, text: list[int]) -> None:
        """Cover what the text has gained."""
        self.add(text[self._covered :])
        self._covered = len(text)

    def add(self, tokens: list[int]) -> None:
        """Cover these."""
        for token in tokens:
            self._misses *= 0.98
            if token < self.head_rows:
                continue
            if self._recent.pop(token, True):
                self._misses += 0.02
            self._recent[token] = None
            if len(self._recent) > self.EXTRA_ROWS:
                del self._recent[next(iter(self._recent))]
