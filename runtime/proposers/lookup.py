"""Guessing that the text repeats itself. It needs no draft."""

from weakref import WeakKeyDictionary

from ..sequence import Sequence
from .matcher import Matcher, Scores
from .protocol import Choices, DraftBudget, Proposal, Proposer

# Less than the last token alone scores.
_LEAST_SCORE = 0.19
_SUREST = 0.95


class Lookup(Proposer):
    """Offers the token that followed the earlier place that is most like the text's end."""

    def __init__(self) -> None:
        self._matchers: WeakKeyDictionary[Sequence, Matcher] = WeakKeyDictionary()

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        for sequence in sequences:
            if sequence not in self._matchers:
                self._matchers[sequence] = Matcher()
        return Proposal({s: _Copies(self._matchers[s], s.tokens).after for s in sequences})


class _Copies:
    """One round's guesses for one text. A path is asked for after its parent."""

    def __init__(self, matcher: Matcher, text: list[int]) -> None:
        self._matcher = matcher
        self._scores: dict[tuple[int, ...], Scores] = {(): matcher.scores(text)}
        self._choices: dict[tuple[int, ...], Choices] = {}

    def after(self, path: tuple[int, ...]) -> Choices:
        if path not in self._choices:
            if path:
                self._scores[path] = self._matcher.extend(self._scores[path[:-1]], path[-1])
            token, score = self._matcher.best(self._scores[path])
            # A rough chance, which calibration corrects.
            self._choices[path] = [(token, _SUREST * score**1.5)] if score > _LEAST_SCORE else []
        return self._choices[path]
