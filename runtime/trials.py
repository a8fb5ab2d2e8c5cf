"""Paired trials of a draft against its variants, on the same recorded answers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from ..formats.draft_file import DraftFile
from ..validate.probe_summary import Trial
from .draft_state import DraftState
from .draft_weights import load_weights
from .options import Setup
from .planner import AUTO_ROWS
from .replay import Recording, Replay
from .slips import Variant, reordered_heads
from .target_cache import TargetCache

# Guesses accepted in a round, below which a draft is of no use.
NEXT_TO_NOTHING = 0.2

# A setting does better if it gains this many nats a token, by this many standard errors.
_LEAST_GAIN = 0.03
_SIGNIFICANT = 3.5
# From here up to that, more answers are worth recording.
_PROMISING = 1.0
# Neighbouring blocks score the same tokens, so they count as one observation.
_BLOCKS_TOGETHER = 2
_LEAST_OBSERVATIONS = 8


@dataclass
class Tally:
    """How one variant has fared against the file as it is."""

    variant: Variant
    gains: list[float] = field(default_factory=list)
    # The guesses accepted in each block: the variant's, and the file's own.
    accepted: list[int] = field(default_factory=list)
    own_accepted: list[int] = field(default_factory=list)

    def add(self, scores: Sequence[tuple[float, int]], own: Sequence[tuple[float, int]]) -> None:
        """Take both sides' scores for one answer."""
        gains = [theirs - ours for (theirs, _), (ours, _) in zip(scores, own, strict=True)]
        starts = range(0, len(gains), _BLOCKS_TOGETHER)
        self.gains += [fmean(gains[start : start + _BLOCKS_TOGETHER]) for start in starts]
        self.accepted += [count for _, count in scores]
        self.own_accepted += [count for _, count in own]

    @property
    def significance(self) -> float:
        """The paired t statistic: the mean gain in standard errors."""
        if len(self.gains) < _LEAST_OBSERVATIONS:
            return 0.0
        return fmean(self.gains) / max(stdev(self.gains) / math.sqrt(len(self.gains)), 1e-6)

    @property
    def worse(self) -> bool:
        """Whether it clearly does worse."""
        return self.significance < -_SIGNIFICANT

    @property
    def promising(self) -> bool:
        """Whether it does better, or may turn out to."""
        return self.significance >= _PROMISING and fmean(self.accepted) > NEXT_TO_NOTHING

    @property
    def trial(self) -> Trial:
        """The outcome so far."""
        gain = fmean(self.gains)
        better = (
            gain >= _LEAST_GAIN
            and self.significance >= _SIGNIFICANT
            # Being surer or less sure of the same guesses moves the likelihood too.
            and fmean(self.accepted) > max(fmean(self.own_accepted), NEXT_TO_NOTHING)
        )
        return Trial(self.variant.setting, gain, self.significance, better)


class Trials:
    """A draft's weights, loaded once for all its variants."""

    def __init__(self, target: TargetCache, file: DraftFile, setup: Setup) -> None:
        self._target, self._file, self._setup = target, file, setup
        self._weights = load_weights(target.compute, file, target.file, target.context)
        self._own = Variant("own", "as it is", file.spec)
        self._texts: list[Recording] = []
        self._scores: list[list[tuple[float, int]]] = []
        self.width = max(2, min(file.spec.block_size, AUTO_ROWS))

    def turn_to(self, texts: list[Recording]) -> None:
        """Use these answers from now on."""
        self._texts = texts
        self._scores = [replay.scores() for replay in self._replays(self._own)]

    def rounds(self) -> tuple[list[int], list[float]]:
        """The length and the activation peak of each round of the file as it is."""
        played = [replay.rounds() for replay in self._replays(self._own)]
        return [n for lengths, _ in played for n in lengths], [p for _, ps in played for p in ps]

    def score(self, tally: Tally) -> None:
        """Add the answers to `tally`."""
        for replay, own in zip(self._replays(tally.variant), self._scores, strict=True):
            tally.add(replay.scores(), own)
            # Most variants are soon seen to be worse. Stopping there cannot raise a false alarm.
            if tally.worse and not tally.variant.scrambled:
                return

    def _replays(self, variant: Variant) -> Iterator[Replay]:
        compute = self._target.compute
        weights = self._weights | reordered_heads(compute, self._file, variant)
        state = DraftState(compute, variant.spec, weights, self._setup, self._target.size)
        for text in self._texts:
            yield Replay(state, text, self.width, variant.scrambled)
