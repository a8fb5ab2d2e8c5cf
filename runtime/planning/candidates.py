"""The tokens that may follow a path of guesses, from the draft, the lookup and any constraint."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter

from ..proposers.protocol import Choices, Guesses
from ..text.guide import Guide
from .calibration import BOTH, FORCED, LOOKUP, LOOKUP_ALONE, RIVAL, Calibration, draft_kind

# How strongly a match counts beside a draft. A token that the draft did not list starts with a
# share of what its list leaves, and a little more for drafts that are sure and wrong.
_MATCH_EVIDENCE = 3.0
_UNLISTED_SHARE = 0.2
_LEAST_PROBABILITY = 0.01
# The sampler's noise counts for only this much, since the target drops unlikely tokens first.
_NOISE_WEIGHT = 0.5
_MOST_NOISE = 10.0

# A possible next token: its id, the kind of guess, and the probability that its proposer gives it.
Candidate = tuple[int, int, float]


@dataclass(frozen=True)
class Sources:
    """What guesses for one sequence, and how many guesses it has room for. It is a `Judge`."""

    lookup: Guesses
    draft: Guesses | None
    max_guesses: int
    guide: Guide | None
    calibration: Calibration = field(default_factory=Calibration)
    # For sampled text: by depth, what the draw will add to the logits of some tokens.
    noise: Callable[[int, list[int]], list[float]] | None = None

    def candidates(self, path: tuple[int, ...]) -> list[Candidate]:
        """A path is asked for after its parent."""
        return self._beside(path, self.draft(path) if self.draft else [])

    def likeliest(self, candidates: list[Candidate]) -> tuple[int, float] | None:
        """The best of them, and its chance."""
        chances = [(token, self.calibration.chance(kind, p)) for token, kind, p in candidates]
        return max(chances, key=itemgetter(1), default=None)

    def best(self, path: tuple[int, ...], drafted: Choices) -> tuple[int, float] | None:
        """What the search will take after `path`, if the draft offers `drafted` there."""
        return self.likeliest(self._beside(path, drafted))

    def chance(self, depth: int, probability: float) -> float:
        """That a guess of the draft is right."""
        return self.calibration.chance(draft_kind(depth), probability)

    def _beside(self, path: tuple[int, ...], drafted: Choices) -> list[Candidate]:
        looked_up = self.lookup(path)
        if len(path) < len(self._forced):
            return [(self._forced[len(path)], FORCED, 1.0)]
        merged = _merged(self._allowed(path, drafted), self._allowed(path, looked_up), len(path))
        if self.noise and merged:
            return _with_noise(merged, self.noise(len(path), [token for token, _, _ in merged]))
        return merged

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


def _with_noise(candidates: list[Candidate], noise: list[float]) -> list[Candidate]:
    """A token that the draw is going to favour is a better guess."""
    unlisted = max(1 - sum(p for _, _, p in candidates), _LEAST_PROBABILITY)
    weights = [
        p * math.exp(min(_NOISE_WEIGHT * added, _MOST_NOISE))
        for (_, _, p), added in zip(candidates, noise, strict=True)
    ]
    total = unlisted + sum(weights)
    return [
        (token, kind, w / total) for (token, kind, _), w in zip(candidates, weights, strict=True)
    ]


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
