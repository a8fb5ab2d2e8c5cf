"""How much each earlier place in a text resembles its end."""

import numpy as np
from numpy.typing import NDArray

# For each position: the tokens up to it that equal those up to the end, the nearest counting most.
# So a copy is found again right after a changed name, which an exact n-gram would miss.
Scores = NDArray[np.float32]

_DECAY = np.float32(0.8)
# Tokens further back than this make no difference.
_MEMORY = 32


class Matcher:
    """Follows one text."""

    def __init__(self) -> None:
        self._text = np.empty(0, np.int32)
        self._scores: Scores = np.empty(0, np.float32)

    def scores(self, text: list[int]) -> Scores:
        """Against the end of `text`, which has only grown since the last call."""
        if new := text[len(self._text) :]:
            self._text = np.append(self._text, np.array(new, np.int32))
            scores = np.zeros(len(text), np.float32)
            if len(new) < _MEMORY:
                scores[: len(self._scores)] = self._scores
            for token in new[-_MEMORY:]:
                scores = self.extend(scores, token)
            self._scores = scores
        return self._scores

    def extend(self, scores: Scores, token: int) -> Scores:
        """`scores`, once `token` has followed."""
        extended: Scores = (self._text == token).astype(np.float32)
        extended[1:] += _DECAY * scores[:-1]
        return extended

    def best(self, scores: Scores) -> tuple[int, float]:
        """The token after the latest of the best places, and its score from 0 to 1."""
        if len(scores) < 2:
            return 0, 0.0
        at = len(scores) - 2 - int(scores[-2::-1].argmax())
        return int(self._text[at + 1]), float(scores[at] * (1 - _DECAY))
