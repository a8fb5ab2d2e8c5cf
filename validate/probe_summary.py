"""What a live probe measured. The runtime fills it in."""

from dataclasses import dataclass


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
