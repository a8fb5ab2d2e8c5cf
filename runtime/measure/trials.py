"""Paired trials of a draft against its variants, on the same recorded answers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from ...cython_ext import tensors
from ...formats.checkpoint.overrides import Overrides, reorder_heads
from ...formats.draft.file import DraftFile
from ...formats.gguf.weights import Weight
from ...validate.memory import AUTO_ROWS
from ...validate.probe_summary import Trial
from ..checks import native_errors
from ..proposers.dflash.model import DFlashModel
from ..proposers.dflash.weights import load_weights
from .acceptance import NEXT_TO_NOTHING
from .answers import PROBE_FIX, Answers
from .replay import Recording, Replay
from .slips import Variant

# A setting does better if it gains enough, by this many standard errors.
_SIGNIFICANT = 3.5
# From here up to that, more answers are worth recording.
_PROMISING = 1.0
# One that is this many standard errors short of enough is tried no further.
_HOPELESS = 2.5
# Blocks that start within this many tokens score the same ones, and count as one observation.
_TOKENS_TOGETHER = 8
_LEAST_OBSERVATIONS = 8
# At each anchor: the mean log-likelihood of the next tokens, and the guesses accepted.
Scores = Sequence[tuple[float, int]]
_UNCHANGED = Variant("own", "as it is", Overrides())


@dataclass
class Tally:
    """How one variant has fared against the draft without it."""

    variant: Variant
    gains: list[float] = field(default_factory=list)
    # The guesses accepted in each block: the variant's, and the file's own.
    accepted: list[int] = field(default_factory=list)
    own_accepted: list[int] = field(default_factory=list)

    def add(self, scores: Scores, own: Scores, stride: int) -> None:
        """Take both sides' scores for one answer, from blocks that start `stride` tokens apart."""
        gains = [theirs - ours for (theirs, _), (ours, _) in zip(scores, own, strict=True)]
        together = _TOKENS_TOGETHER // stride
        self.gains += [fmean(gains[i : i + together]) for i in range(0, len(gains), together)]
        self.accepted += [count for _, count in scores]
        self.own_accepted += [count for _, count in own]

    def _lead(self, over: float) -> float:
        """The paired t statistic: by how many standard errors the mean gain is above `over`."""
        if len(self.gains) < _LEAST_OBSERVATIONS:
            return 0.0
        error = max(stdev(self.gains) / math.sqrt(len(self.gains)), 1e-6)
        return (fmean(self.gains) - over) / error

    @property
    def significance(self) -> float:
        """The mean gain in standard errors."""
        return self._lead(0)

    @property
    def worse(self) -> bool:
        """Whether it clearly does worse."""
        return self.significance < -_SIGNIFICANT

    @property
    def hopeless(self) -> bool:
        """Whether it clearly gains too little to count."""
        return self._lead(self.variant.least_gain) < -_HOPELESS

    @property
    def undecided(self) -> bool:
        """Whether a closer look at the same answers could show it to do better."""
        useful = fmean(self.accepted) > NEXT_TO_NOTHING
        return useful and self.significance > 0 and not self.hopeless

    @property
    def promising(self) -> bool:
        """Whether it is worth recording more answers for."""
        return self.undecided and self.significance >= _PROMISING

    @property
    def trial(self) -> Trial:
        """The outcome so far."""
        gain = fmean(self.gains)
        better = (
            gain >= self.variant.least_gain
            and self.significance >= _SIGNIFICANT
            # Being surer or less sure of the same guesses moves the likelihood too.
            and fmean(self.accepted) > max(fmean(self.own_accepted), NEXT_TO_NOTHING)
        )
        return Trial(self.variant.setting, gain, self.significance, better)


class Trials:
    """A draft's weights, loaded once for all its variants."""

    def __init__(self, answers: Answers, file: DraftFile) -> None:
        self._target, self._file, self._config = answers.target, file, answers.config
        with native_errors(file.path, "loading it", PROBE_FIX):
            target = self._target
            self._weights = load_weights(target.compute, file, target.file, target.context)
        self._fixes = Overrides()
        self._texts: list[Recording] = []
        self._stride = 1
        self._scores: list[Scores] = []
        self.width = max(2, min(file.spec.block_size, AUTO_ROWS))

    def turn_to(self, texts: list[Recording], stride: int, fixes: Overrides) -> None:
        """From now on start a block every `stride` tokens of these answers, with `fixes` made."""
        self._texts, self._stride, self._fixes = texts, stride, fixes
        self._scores = [replay.scores(stride) for replay in self._replays(_UNCHANGED, texts)]

    def rounds(self, texts: list[Recording]) -> list[tuple[list[int], list[float]]]:
        """For each of `texts`, the length and the activation peak of each round."""
        return [replay.rounds() for replay in self._replays(_UNCHANGED, texts)]

    def score(self, tally: Tally) -> None:
        """Add the answers to `tally`."""
        replays = self._replays(tally.variant, self._texts)
        for replay, own in zip(replays, self._scores, strict=True):
            tally.add(replay.scores(self._stride), own, self._stride)
            # Most variants are soon seen to be no better. Stopping there raises no false alarm.
            if tally.hopeless and not tally.variant.scrambled:
                return

    def _replays(self, variant: Variant, texts: list[Recording]) -> Iterator[Replay]:
        compute, overrides = self._target.compute, self._fixes | variant.overrides
        spec, weights = overrides.apply(self._file.spec), self._weights.copy()
        if overrides.rope_layout:
            stored = {role: Weight.stored(info) for role, info in self._file.tensors.items()}
            # Whole rows move, so quantised ones need no decoding.
            for role, moved in reorder_heads(stored, spec, overrides.rope_layout).items():
                data = moved.read(0, moved.shape[0])
                weights[role] = tensors.weights(compute, moved.type, moved.shape, data)
        draft = DFlashModel(compute, spec, weights, self._config, self._target.size)
        taps = spec.taps(self._target.file.layer_count)
        for text in texts:
            yield Replay(draft, taps, text, self.width, variant.scrambled)
