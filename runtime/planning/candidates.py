"""The tokens that may follow a path of guesses, from the draft, the lookup and any constraint."""

from dataclasses import dataclass
from functools import cached_property

from ..proposers.protocol import Choices, Guesses
from ..text.guide import Guide
from .calibration import BOTH, FORCED, LOOKUP, LOOKUP_ALONE, RIVAL, draft_kind

# How strongly a match counts beside a draft. A token that the draft did not list starts with a
# share of what its list leaves, and a little more for drafts that are sure and wrong.
_MATCH_EVIDENCE = 3.0
_UNLISTED_SHARE = 0.2
_LEAST_PROBABILITY = 0.01

# A possible next token: its id, the kind of guess, and the probability that its proposer gives it.
Candidate = tuple[int, int, float]


@dataclass(frozen=True)
class Sources:
    """What guesses for one sequence, and how many guesses it has room for."""

    lookup: Guesses
    draft: Guesses | None
    max_guesses: int
    guide: Guide | None = None

    def candidates(self, path: tuple[int, ...]) -> list[Candidate]:
        """A path is asked for after its parent."""
        drafted, looked_up = self.draft(path) if self.draft else [], self.lookup(path)
        if len(path) < len(self._forced):
            return [(self._forced[len(path)], FORCED, 1.0)]
        return _merged(self._allowed(path, drafted), self._allowed(path, looked_up), len(path))

    @cached_property
    def _forced(self) -> list[int]:
        return self.guide.forced() if self.guide else []

    def _allowed(self, path: tuple[int, ...], choices: Choices) -> Choices:
        """The target cannot choose a forbidden token, so the others share its probability."""
        if not self.guide:
            return choices
        kept = [(token, p) for token, p in choices if self.guide.allows([*path, token])]
        forbidden = sum(p for _, p in choices) - sum(p for _, p in kept)
        return [(token, min(p / max(1 - forbidden, _LEAST_PROBABILITY), 1)) for token, p in kept]


def _merged(drafted: Choices, looked_up: Choices, depth: int) -> list[Candidate]:
    if not looked_up:
        return [(token, draft_kind(depth), probability) for token, probability in drafted]
    copied, trust = looked_up[0]
    if not drafted:
        return [(copied, LOOKUP, trust)]
    # The match multiplies the odds of its token, so a draft that is sure of another still wins.
    weights = dict(drafted)
    unlisted = max(1 - sum(weights.values()), 0)
    kind = BOTH if copied in weights else LOOKUP_ALONE
    own = weights.pop(copied, _UNLISTED_SHARE * unlisted + _LEAST_PROBABILITY)
    raised = own * (1 + _MATCH_EVIDENCE * trust / (1 - trust))
    total = 1 - own + raised
    merged = [(token, RIVAL, probability / total) for token, probability in weights.items()]
    return [*merged, (copied, kind, raised / total)]
