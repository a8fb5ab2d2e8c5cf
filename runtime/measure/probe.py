"""The live probe: how well a draft guesses, and whether a known slip holds it back."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from ...formats.checkpoint.overrides import Overrides
from ...formats.draft.file import DraftFile
from ...formats.gguf.weights import F16_MAX
from ...formats.target.file import TargetFile
from ...validate.findings import Finding
from ...validate.kinds import DFlashDraft, Draft
from ...validate.probe_summary import ProbeSummary
from ...validate.rules import probe as rules
from ..checks import native_errors
from ..options import Progress
from ..system import default_threads
from ..target.trial_load import try_loading
from .acceptance import NEXT_TO_NOTHING, acceptance_by_position
from .agreement import probe_proposer
from .answers import PROBE_FIX, SPARSE, Answers
from .slips import Variant, slips
from .trials import Tally, Trials

# The features have to multiply the accepted guesses by this much.
_OVER_SCRAMBLED = 1.5
_NEAR_F16 = F16_MAX / 2


def open_answers(
    target: TargetFile, drafts: Sequence[Draft], threads: int | None, progress: Progress
) -> Answers:
    """Load `target` to capture the layers that `drafts` read, and those that a slip would."""
    own, wanted = set[int](), set[int]()
    for draft in drafts:
        own.update(draft.taps(target))
        if isinstance(draft, DFlashDraft):
            file = draft.file
            for overrides in (Overrides(), *(slip.overrides for slip in slips(file.spec, target))):
                wanted |= _taps(file, target, overrides)
    # Asked as the load will ask, so that one trial load usually serves both.
    trial = try_loading(target, list(wanted), threads or default_threads())
    layers = sorted(wanted.difference(trial.missing_layers) | own)
    inside = next((draft.head for draft in drafts if draft.head and draft.head.inside), None)
    return Answers(target, layers, threads, progress, inside)


def probe_draft(
    draft: Draft, answers: Answers, progress: Progress
) -> tuple[ProbeSummary, list[Finding]]:
    """Play the target's answers to a draft, and to each variant of a DFlash draft."""
    if not isinstance(draft, DFlashDraft):
        summary = probe_proposer(draft, answers)
        return summary, [replace(f, fix=draft.fix_if_missing) for f in _check_acceptance(summary)]
    file = draft.file
    probe, target_file = _Probe(file, answers, progress), answers.target.file
    with native_errors(file.path, "running it", PROBE_FIX):
        texts = answers.batch(0)
        control = Tally(Variant("control", "features scrambled", Overrides(), scrambled=True))
        probe.trials.turn_to(texts, SPARSE, Overrides())
        probe.trials.score(control)
        played = probe.trials.rounds(texts)
        tallies = rivals = probe.compare(Overrides(), [])
        # One slip can make other changes look good, so the rest are tried again without it.
        fixes, undone = Overrides(), []
        while best := _best(rivals):
            undone.append(best)
            fixes |= best.variant.overrides
            rivals = probe.compare(fixes, [tally.variant.family for tally in undone])
    taps = file.spec.taps(target_file.layer_count)
    lengths = [length for rounds, _ in played for length in rounds]
    summary = ProbeSummary(
        prompts=len(texts),
        tokens=sum(lengths),
        width=probe.trials.width,
        tokens_per_round=fmean(lengths),
        acceptance=acceptance_by_position(lengths, probe.trials.width - 1),
        feature_peak=_peak([np.abs(text.features(taps)).max() for text in texts]),
        activation_peak=_peak([peak for _, peaks in played for peak in peaks]),
        trials=[tally.trial for tally in (control, *tallies)],
    )
    repair = rules.repair(file, target_file, fixes)
    slipped = [replace(_slip_finding(tally), fix=repair) for tally in undone]
    return summary, [*_findings(summary, control), *slipped]


class _Probe:
    """The search for a variant of one draft that does better."""

    def __init__(self, file: DraftFile, answers: Answers, progress: Progress) -> None:
        self._file, self._target = file, answers.target.file
        self._answers, self._progress = answers, progress
        self.trials = Trials(answers, file)

    def compare(self, fixes: Overrides, settled: list[str]) -> list[Tally]:
        """Hold each variant, but for the `settled` families, against the file with `fixes`."""
        captured = set(self._answers.layers)
        tallies = {
            variant: Tally(variant)
            for variant in slips(fixes.apply(self._file.spec), self._target)
            if variant.family not in settled
            and _taps(self._file, self._target, fixes | variant.overrides) <= captured
        }
        self._play(list(tallies.values()), 0, SPARSE, fixes)
        if _best(tallies.values()):
            return list(tallies.values())
        # The leader of each family starts afresh, with a block at every token.
        undecided = sorted((t for t in tallies.values() if t.undecided), key=lambda t: t.trial.gain)
        rivals = list({t.variant.family: Tally(t.variant) for t in undecided}.values())
        tallies |= {tally.variant: tally for tally in rivals}
        for batch in range(self._answers.batch_count):
            if rivals:
                self._play(rivals, batch, 1, fixes)
            rivals = [] if _best(rivals) else [tally for tally in rivals if tally.promising]
        return list(tallies.values())

    def _play(self, tallies: list[Tally], batch: int, stride: int, fixes: Overrides) -> None:
        self.trials.turn_to(self._answers.batch(batch), stride, fixes)
        for done, tally in enumerate(tallies, 1):
            self.trials.score(tally)
            self._progress(done, len(tallies))


def _taps(file: DraftFile, target: TargetFile, overrides: Overrides) -> set[int]:
    return set(overrides.apply(file.spec).taps(target.layer_count))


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
