"""Several drafts on the same recorded answers, each against the first."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from ...validate.kinds import DFlashDraft, Draft
from ...validate.probe_summary import DraftComparison, Standing
from ..checks import native_errors
from ..options import Progress
from .agreement import proposed_rounds
from .answers import PROBE_FIX, Answers
from .trials import Trials

_Z = NormalDist().inv_cdf(0.975)


def compare_drafts(
    drafts: Sequence[tuple[str, Draft]], answers: Answers, progress: Progress
) -> DraftComparison:
    """Count the rounds that each draft, given with its name, takes for each answer."""
    texts, counts = answers.all(), []
    for done, (_, draft) in enumerate(drafts, 1):
        if isinstance(draft, DFlashDraft):
            with native_errors(draft.file.path, "running it", PROBE_FIX):
                played = [lengths for lengths, _ in Trials(answers, draft.file).rounds(texts)]
        else:
            played = proposed_rounds(draft, answers, texts)
        counts.append([len(lengths) for lengths in played])
        progress(done, len(drafts))
    tokens = sum(map(sum, played))
    standings = [
        Standing(name, tokens / sum(rounds), *paired_change(counts[0], rounds))
        for (name, _), rounds in zip(drafts, counts, strict=True)
    ]
    return DraftComparison(len(texts), tokens, standings)


def paired_change(first: Sequence[int], other: Sequence[int]) -> tuple[float, float]:
    """The relative change in tokens a round, and the half-width of its 95% interval.

    Both took these rounds for the same tokens, so the change is a ratio of sums. An answer is one
    observation, since its rounds depend on each other.
    """
    ratio, freedom = sum(first) / sum(other), len(first) - 1
    residuals = np.array(first) - ratio * np.array(other)
    error = math.sqrt(len(first) / freedom * (residuals @ residuals)) / sum(other)
    # Student's t, by its series in 1 / freedom.
    t = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    return ratio - 1, t * error
