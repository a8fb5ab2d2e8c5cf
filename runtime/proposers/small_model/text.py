"""What the small model is given of a text. A long prompt costs more to read than it wins."""

from bisect import bisect_left
from copy import copy
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ...sequence import Sequence
from ..protocol import Choices
from ..stepwise import DraftChain


class DraftText(Protocol):
    """One slot's text in the small model's tokens, which end with those of the anchor."""

    tokens: list[int]
    # The same token's id in the other vocabulary, or -1.
    to_target: NDArray[np.int32]
    to_draft: NDArray[np.int32]

    def follow(self, sequence: Sequence, allowance: int) -> None:
        """Add what the text has gained, in at most about `allowance` tokens."""

    def spell(self, path: tuple[int, ...]) -> list[int]:
        """The small model's tokens for these guesses."""

    def offer(self, chain: DraftChain, choices: Choices) -> None:
        """Add to `chain` what the small model's choices come to in the target's tokens."""

    def rewound(self, length: int) -> Self:
        """A copy that tells nothing of the target's tokens from `length` on."""


def ends_of(length: int, allowance: int) -> tuple[int, int]:
    """How many of its first and of its last tokens to read of a message that is too long.

    It says what it is about at its start, and mostly what is wanted at its end.
    """
    if length <= allowance:
        return length, 0
    return allowance * 3 // 7, allowance - allowance * 3 // 7


class Excerpt(DraftText):
    """Parts of the text itself, for a model with the target's vocabulary and `size` positions."""

    def __init__(self, draft_vocab: int, target_vocab: int, size: int) -> None:
        # Either vocabulary may have more padding.
        self.to_target = np.arange(min(draft_vocab, target_vocab), dtype=np.int32)
        self.to_draft = np.minimum(np.arange(target_vocab, dtype=np.int32), draft_vocab - 1)
        self.tokens = []
        # Each token's position in the text.
        self._origins: list[int] = []
        self._size = size

    def follow(self, sequence: Sequence, allowance: int) -> None:
        text = sequence.tokens
        if len(text) > self._size:
            allowance = min(allowance, self._size // 2)
            if len(self.tokens) + min(len(text) - self._covered, allowance) > self._size:
                self._keep(self._size // 8)
        elif sequence.width != "auto" and self._covered > len(self.tokens):
            self._keep(next(at for at, origin in enumerate(self._origins) if origin != at))
        start = self._covered
        if start and len(text) - start > allowance:
            # What the target had cached is older than this request's own message.
            start = max(start, min(sequence.cached_tokens, len(text) - allowance))
        first, last = ends_of(len(text) - start, allowance)
        if start >= sequence.prompt_length:
            first, last = 0, first + last
        positions = [*range(start, start + first), *range(len(text) - last, len(text))]
        self.tokens += self.spell(tuple(text[at] for at in positions))
        self._origins += positions

    def spell(self, path: tuple[int, ...]) -> list[int]:
        return [int(self.to_draft[token]) for token in path]

    def offer(self, chain: DraftChain, choices: Choices) -> None:
        chain.add(choices)

    def rewound(self, length: int) -> Self:
        other = copy(self)
        other._keep(bisect_left(self._origins, length))
        return other

    @property
    def _covered(self) -> int:
        return self._origins[-1] + 1 if self._origins else 0

    def _keep(self, count: int) -> None:
        self.tokens, self._origins = self.tokens[:count], self._origins[:count]
