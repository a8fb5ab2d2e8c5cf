"""A draft's last mistake tells something of its next one.

Where the target rated a token higher than the draft did, it mostly will at the next position too,
since it knows more of what the text is about. Both sets of logits are there for nothing.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

# The share of a mistake that the next position repeats, and how that fades with each further one.
# They were fitted to SmolLM2-135M's guesses at SmolLM2-1.7B.
_REPEATED, _FADING = 0.39, 0.53
# Further below the likeliest token, differences are noise.
_FLOOR = -17.5


@dataclass(frozen=True)
class Scored:
    """A draft's logits at one position, for those tokens that it scored."""

    ids: NDArray[np.int32]
    logits: Logits


class Correction:
    """From both models' logits at the position of the anchor."""

    def __init__(
        self, draft: Scored, target: Logits, to_target: NDArray[np.int32], anchor: int
    ) -> None:
        """`anchor` is the draft's token, and `to_target` is -1 for one that the target lacks."""
        ids = to_target.take(draft.ids)
        theirs, own = (
            _from_top(target.take(ids), target.max()),
            _from_top(draft.logits, draft.logits.max()),
        )
        self._mistakes = np.zeros(len(to_target), np.float32)
        self._mistakes[draft.ids] = np.where(ids < 0, 0, theirs - own)
        # It has been said now.
        self._mistakes[anchor] = 0

    def apply(self, scored: Scored, distance: int) -> Logits:
        """The logits of a position that lies `distance` past the first guess."""
        return scored.logits + _REPEATED * _FADING**distance * self._mistakes.take(scored.ids)


def _from_top(logits: Logits, top: float) -> Logits:
    clipped: Logits = np.maximum(logits - top, _FLOOR)
    return clipped
