"""Guessing that the text repeats itself. It needs no draft."""

from functools import partial

from ..core.sequence import Sequence
from .ngrams import LONGEST_MATCH
from .protocol import Choices, DraftBudget, Proposal, Proposer

# A match of this many tokens claims an even chance. Calibration corrects the claims.
_EVEN_MATCH = 4


class Lookup(Proposer):
    """Offers the token that followed the best earlier match of the text's end."""

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        for sequence in sequences:
            sequence.ngrams.follow(sequence.tokens)
        return Proposal({sequence: partial(_copy, sequence) for sequence in sequences})


def _copy(sequence: Sequence, path: tuple[int, ...]) -> Choices:
    text = sequence.tokens
    at, matched = sequence.ngrams.find(text, (*text[-LONGEST_MATCH:], *path)[-LONGEST_MATCH:])
    return [(text[at], matched / (matched + _EVEN_MATCH))] if matched else []
