"""Learning how often a guess that claims a given probability is right."""

import math

# The kinds of guess. Where the draft and the lookup both guess, a token is offered by BOTH, by the
# LOOKUP_ALONE, or by the draft as its RIVAL. A constraint leaves no choice but a FORCED one.
DRAFT_FIRST, DRAFT_LATER, LOOKUP, BOTH, LOOKUP_ALONE, RIVAL, FORCED = range(7)
_KINDS = 7
_BINS = 8
# In expected hits: how much evidence outweighs the prior, and how much is remembered.
_PRIOR = 2.0
_MEMORY = 60.0


def draft_kind(depth: int) -> int:
    """The kind of a draft's guess that has `depth` others before it."""
    return DRAFT_LATER if depth else DRAFT_FIRST


class Calibration:
    """The ratio of hits to claimed hits, for each kind of guess and size of claim.

    A bin with little evidence follows its kind, so a useless draft is found out in a few rounds.
    """

    def __init__(self) -> None:
        # Each kind has its bins, then their total.
        self._hits = [0.0] * (_KINDS * (_BINS + 1))
        self._claimed = self._hits.copy()

    def chance(self, kind: int, claim: float) -> float:
        """The probability that such a guess is right."""
        cell, total = self._cells(kind, claim)
        hits, claimed = self._hits, self._claimed
        overall = (hits[total] + 1) / (claimed[total] + 1)
        return min(claim * (hits[cell] + _PRIOR * overall) / (claimed[cell] + _PRIOR), 0.98)

    def record(self, kind: int, claim: float, hit: bool) -> None:
        """Count one guess whose truth is now known."""
        fade = 1 - claim / _MEMORY
        for cell in self._cells(kind, claim):
            self._hits[cell] = self._hits[cell] * fade + hit
            self._claimed[cell] = self._claimed[cell] * fade + claim

    @staticmethod
    def _cells(kind: int, claim: float) -> tuple[int, int]:
        first = kind * (_BINS + 1)
        return first + min(int(math.sqrt(claim) * _BINS), _BINS - 1), first + _BINS
