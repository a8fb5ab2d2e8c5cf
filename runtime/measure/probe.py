"""The live probe: how well a draft guesses, and whether a known slip holds it back."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

from ...formats.draft_file import DraftFile
from ...formats.errors import StrPath
from ...formats.overrides import Overrides
from ...formats.target_file import TargetFile
from ...formats.weights import F16_MAX
from ...validate.findings import Finding
from ...validate.probe_summary import ProbeSummary
from ...validate.rules import probe as rules
from ..checks import native_errors
from ..loading import load_alone, open_pair
from ..options import Progress
from ..system import default_threads
from ..target.trial_load import try_loading
from . import answers
from .acceptance import acceptance_by_position
from .agreement import probe_small_model
from .answers import PROBE_FIX, SPARSE, probe_config, record_batch
from .replay import Recording
from .slips import Variant, slips
from .trials import NEXT_TO_NOTHING, Tally, Trials

# The features have to multiply the accepted guesses by this much.
_OVER_SCRAMBLED = 1.5
_NEAR_F16 = F16_MAX / 2


def probe_pair(
    draft: StrPath, target: StrPath, threads: int | None = None, progress: Progress | None = None
) -> tuple[ProbeSummary, list[Finding]]:
    """Record the target's answers once, then play them to the draft and to each variant of it."""
    target_file, file = open_pair(target, draft)
    assert file is not None
    progress = progress or (lambda *_: None)
    if isinstance(file, TargetFile):
        summary = probe_small_model(file, target_file, threads, progress)
        fix = "Use a smaller model of the target's own family"
        return summary, [replace(finding, fix=fix) for finding in _check_acceptance(summary)]
    probe = _Probe(file, target_file, threads, progress)
    with native_errors(file.path, "running it", PROBE_FIX):
        texts = probe.answers(0)
        control = Tally(Variant("control", "features scrambled", Overrides(), scrambled=True))
        probe.trials.turn_to(texts, SPARSE, Overrides())
        probe.trials.score(control)
        lengths, peaks = probe.trials.rounds()
        tallies = rivals = probe.compare(Overrides(), [])
        # One slip can make other changes look good, so the rest are tried again without it.
        fixes, undone = Overrides(), []
        while best := _best(rivals):
            undone.append(best)
            fixes |= best.variant.overrides
            rivals = probe.compare(fixes, [tally.variant.family for tally in undone])
    taps = file.spec.taps(target_file.layer_count)
    summary = ProbeSummary(
        prompts=len(texts),
        tokens=sum(lengths),
        width=probe.trials.width,
        tokens_per_round=fmean(lengths),
        acceptance=acceptance_by_position(lengths, probe.trials.width - 1),
        feature_peak=_peak([np.abs(text.features(taps)).max() for text in texts]),
        activation_peak=_peak(peaks),
        trials=[tally.trial for tally in (control, *tallies)],
    )
    repair = rules.repair(file, target_file, fixes)
    slipped = [replace(_slip_finding(tally), fix=repair) for tally in undone]
    return summary, [*_findings(summary, control), *slipped]


class _Probe:
    """A loaded pair, and the target's answers so far."""

    def __init__(
        self, file: DraftFile, target: TargetFile, threads: int | None, progress: Progress
    ) -> None:
        self._file, self._target, self._progress = file, target, progress
        config = probe_config(target, threads)
        own = self._taps(Overrides())
        wanted = own.union(*(self._taps(slip.overrides) for slip in slips(file.spec, target)))
        # Asked as the load will ask, so that one trial load usually serves both.
        trial = try_loading(target, list(wanted), threads or default_threads())
        self._layers = sorted(wanted.difference(trial.missing_layers) | own)
        self._model = load_alone(target, config, self._layers)
        with native_errors(file.path, "loading it", PROBE_FIX):
            self.trials = Trials(self._model, file, config)
        self._answers: dict[int, list[Recording]] = {}

    def answers(self, batch: int) -> list[Recording]:
        """The answers to one of `BATCHES`, recorded when they are first needed."""
        if batch not in self._answers:
            self._answers[batch] = record_batch(self._model, self._layers, batch, self._progress)
        return self._answers[batch]

    def compare(self, fixes: Overrides, settled: list[str]) -> list[Tally]:
        """Hold each variant, but for the `settled` families, against the file with `fixes`."""
        tallies = {
            variant: Tally(variant)
            for variant in slips(fixes.apply(self._file.spec), self._target)
            if variant.family not in settled
            and self._taps(fixes | variant.overrides) <= set(self._layers)
        }
        self._play(list(tallies.values()), 0, SPARSE, fixes)
        if _best(tallies.values()):
            return list(tallies.values())
        # The leader of each family starts afresh, with a block at every token.
        undecided = sorted((t for t in tallies.values() if t.undecided), key=lambda t: t.trial.gain)
        rivals = list({t.variant.family: Tally(t.variant) for t in undecided}.values())
        tallies |= {tally.variant: tally for tally in rivals}
        for batch in range(len(answers.BATCHES)):
            if rivals:
                self._play(rivals, batch, 1, fixes)
            rivals = [] if _best(rivals) else [tally for tally in rivals if tally.promising]
        return list(tallies.values())

    def _play(self, tallies: list[Tally], batch: int, stride: int, fixes: Overrides) -> None:
        self.trials.turn_to(self.answers(batch), stride, fixes)
        for done, tally in enumerate(tallies, 1):
            self.trials.score(tally)
            self._progress(done, len(tallies))

    def _taps(self, overrides: Overrides) -> set[int]:
        return set(overrides.apply(self._file.spec).taps(self._target.layer_count))


def _best(tallies: Iterable[Tally]) -> Tally | None:
    """Of the variants that do better, the one that gains most."""
    better = (tally for tally in tallies if tally.trial.better)
    return max(better, key=lambda tally: tally.trial.gain, default=None)


def _slip_finding(best: Tally) -> Finding:
    return rules.SLIP.finding(
        f"it does better with {best.trial.setting}: the target's tokens are "
        f"{math.exp(best.trial.gain):.2f} times as likely, and {fmean(best.accepted):.2f} "
        f"guesses a block are right instead of {fmean(best.own_accepted):.2f}"
    )


def _peak(values: list[float]) -> float | None:
    peak = float(np.max(values))
    return peak if math.isfinite(peak) else None


def _check_acceptance(summary: ProbeSummary) -> Iterator[Finding]:
    if summary.tokens_per_round < 1 + NEXT_TO_NOTHING:
        yield rules.NO_ACCEPTANCE.finding(
            f"a round gives {summary.tokens_per_round:.2f} tokens, where plain decoding gives 1"
        )


def _findings(summary: ProbeSummary, control: Tally) -> Iterator[Finding]:
    yield from _check_acceptance(summary)
    own, scrambled = fmean(control.own_accepted), fmean(control.accepted)
    if own <= _OVER_SCRAMBLED * scrambled or not control.worse:
        yield rules.IGNORES_FEATURES.finding(
            f"{own:.2f} guesses a block are right, and {scrambled:.2f} with the features scrambled"
        )
    # A target's few huge states are usual, and harmless for as long as they fit.
    peaks = (
        ("the draft's activations", summary.activation_peak, _NEAR_F16),
        ("the features that the draft reads", summary.feature_peak, F16_MAX),
    )
    for subject, peak, limit in peaks:
        if peak is None:
            yield rules.F16_RANGE.finding(f"{subject} are not finite")
        elif peak > limit:
            yield rules.F16_RANGE.finding(f"{subject} reach {peak:,.0f}")
