"""What a live probe measured. The runtime fills it in."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Trial:
    """Another setting against the file's own, on the same target tokens."""

    setting: str
    # Mean change in the log-likelihood of a token, in nats, and that in standard errors.
    gain: float
    significance: float
    better: bool


@dataclass(frozen=True)
class ProbeSummary:
    """Greedy rounds of `width` slots on the built-in prompts.

    A peak is None if it is not finite, and for a small model.
    """

    prompts: int
    tokens: int
    width: int
    tokens_per_round: float
    # The share of rounds that accept their first guess, their first two, and so on.
    acceptance: list[float]
    feature_peak: float | None
    activation_peak: float | None
    trials: list[Trial]


@dataclass(frozen=True)
class Standing:
    """One draft in a comparison."""

    draft: str
    tokens_per_round: float
    # In tokens a round, as a share of the first draft's; and the half-width of its 95% interval.
    change: float
    margin: float

    @property
    def outcome(self) -> Literal["loses", "gains", "the same", "no clear difference"]:
        """What the interval shows."""
        if abs(self.change) > self.margin:
            return "loses" if self.change < 0 else "gains"
        return "no clear difference" if self.margin else "the same"


@dataclass(frozen=True)
class DraftComparison:
    """Several drafts' greedy rounds on the same answers."""

    answers: int
    tokens: int
    drafts: list[Standing]

    def to_dict(self) -> dict[str, Any]:
        """As `validate --json` prints it."""
        drafts = [asdict(standing) | {"outcome": standing.outcome} for standing in self.drafts]
        return asdict(self) | {"drafts": drafts}
