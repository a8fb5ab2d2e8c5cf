"""What one pass of the target runs, and what came of it."""

from dataclasses import dataclass

from .sequence import Sequence
from .target.model import Segment


@dataclass(frozen=True)
class Entry:
    """A sequence's rows: a chunk of its prompt, or its anchor with the guesses after it."""

    sequence: Sequence
    segment: Segment
    is_prompt: bool = False
    # So many of its last rows only make it as long as the others, and are never accepted.
    filler: int = 0

    @property
    def guesses(self) -> int:
        """How many of its rows are guesses."""
        return 0 if self.is_prompt else len(self.segment.tokens) - 1 - self.filler


Batch = list[Entry]


@dataclass(frozen=True)
class Verdict:
    """How many rows of an entry are now text, and the tokens that were drawn after them."""

    kept: int
    tokens: list[int]
    # How many of those tokens had been guessed.
    guessed: int = 0


@dataclass(frozen=True)
class Outcome:
    """A verdict for each entry. `seconds` covers the pass, sampling and rolling back."""

    verdicts: list[Verdict]
    seconds: float
