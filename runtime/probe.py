"""The live probe: how well a draft guesses, and whether a known slip holds it back."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..formats.draft_file import DraftFile
from ..formats.errors import DFlashError, StrPath
from ..validate.findings import Finding
from ..validate.probe_summary import F16_MAX, ProbeSummary, Trial
from ..validate.rules import probe as rules
from .acceptance import acceptance_by_position
from .checks import native_errors
from .draft_state import DraftState
from .draft_weights import load_weights
from .loading import open_pair
from .options import Request, Setup
from .planner import AUTO_ROWS
from .prompts import prompt_tokens
from .replay import Recording, Replay, record
from .sample_prompts import PROMPTS
from .slips import Variant, reordered_heads, slips
from .target_cache import TargetCache

# Mostly what drafts are good at, since a slip can only show where there is something to lose.
_PROMPTS = (
    *PROMPTS["code"][:3],
    *PROMPTS["arithmetic"][:3],
    PROMPTS["explanation"][0],
    PROMPTS["summary"][0],
)
_TOKENS = 64
_CONTEXT = 2048
_LEAST_BLOCKS = 16

# Guesses accepted in a round, below which a draft is of no use.
_NEXT_TO_NOTHING = 0.2
# The features have to multiply the accepted guesses by this much.
_OVER_SCRAMBLED = 1.5
# A setting does better if it gains this many nats a token, by this many standard errors.
_LEAST_GAIN = 0.05
_LEAST_SIGNIFICANCE = 4.0
_NEAR_F16 = F16_MAX / 2

Progress = Callable[[int, int], object]


@dataclass(frozen=True)
class _Outcome:
    variant: Variant
    trial: Trial
    # Mean guesses accepted at the same anchors by the variant, and by the file as it is.
    accepted: float
    own_accepted: float


def probe_pair(
    draft: StrPath, target: StrPath, threads: int | None = None, progress: Progress | None = None
) -> tuple[ProbeSummary, list[Finding]]:
    """Record the target's answers once, then play them to the draft and to each variant of it."""
    target_file, file = open_pair(target, draft)
    assert file is not None
    variants = [
        Variant("control", "features scrambled", file.spec, scrambled=True),
        *slips(file.spec, target_file),
    ]
    layers = sorted({layer for variant in variants for layer in variant.spec.target_layer_ids})
    setup = Setup(min(_CONTEXT, target_file.context_length), threads=threads)
    total = len(_PROMPTS) + 1 + len(variants)
    steps = iter(range(1, total + 1))

    def step() -> None:
        if progress:
            progress(next(steps), total)

    cache = TargetCache(target_file, setup, layers, 1)
    with native_errors(target_file.path, "running it", "Validate it without --probe."):
        texts = _record_answers(cache, layers, step)
    with native_errors(file.path, "running it", "Validate it without --probe."):
        bench = _Bench(cache, file, setup, texts)
        lengths, peaks = bench.rounds()
        step()
        outcomes = []
        for variant in variants:
            outcomes.append(bench.compare(variant))
            step()
    features = [np.abs(text.features(file.spec.target_layer_ids)).max() for text in texts]
    summary = ProbeSummary(
        prompts=len(texts),
        tokens=sum(lengths),
        width=bench.width,
        tokens_per_round=sum(lengths) / len(lengths),
        acceptance=acceptance_by_position(lengths, bench.width - 1),
        feature_peak=_peak(features),
        activation_peak=_peak(peaks),
        trials=[outcome.trial for outcome in outcomes],
    )
    return summary, list(_findings(summary, outcomes))


def significance(differences: NDArray[np.float64]) -> float:
    """The paired t statistic: the mean of `differences` in standard errors."""
    if len(differences) < 2:
        return 0.0
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    return float(differences.mean() / max(error, 1e-6))


def _record_answers(
    cache: TargetCache, layers: list[int], step: Callable[[], None]
) -> list[Recording]:
    # Most drafts are trained on answers without thinking.
    request = Request(
        raw=cache.file.chat_template is None, template_options={"enable_thinking": False}
    )
    texts = []
    for prompt in _PROMPTS:
        tokens = prompt_tokens(cache.model, cache.file, prompt, request)
        if 0 < len(tokens) < cache.size:
            texts.append(record(cache, layers, tokens, min(_TOKENS, cache.size - len(tokens))))
        step()
    if sum(len(text.anchors) for text in texts) < _LEAST_BLOCKS:
        cause = "its answers to the built-in prompts are too short to judge a draft by"
        raise DFlashError(cache.file.path, cause, "Try `dflash-gguf bench` with your own prompts.")
    return texts


class _Bench:
    """A draft's weights, loaded once for all its variants, and the scores that they must beat."""

    def __init__(
        self, cache: TargetCache, file: DraftFile, setup: Setup, texts: list[Recording]
    ) -> None:
        self._cache, self._file, self._setup, self._texts = cache, file, setup, texts
        self._weights = load_weights(cache.compute, file, cache.file, cache.context)
        self._own = Variant("own", "as it is", file.spec)
        self.width = max(2, min(file.spec.block_size, AUTO_ROWS))
        self._scores = np.array([s for replay in self._replays(self._own) for s in replay.scores()])

    def rounds(self) -> tuple[list[int], list[float]]:
        played = [replay.rounds() for replay in self._replays(self._own)]
        return [n for lengths, _ in played for n in lengths], [p for _, ps in played for p in ps]

    def compare(self, variant: Variant) -> _Outcome:
        scores: list[tuple[float, int]] = []
        for replay in self._replays(variant):
            scores += replay.scores()
            if len(scores) < _LEAST_BLOCKS:
                continue
            theirs, ours = np.array(scores), self._scores[: len(scores)]
            gains = theirs[:, 0] - ours[:, 0]
            # Most variants are soon seen to be worse. Stopping there cannot raise a false alarm.
            if significance(gains) < -_LEAST_SIGNIFICANCE and not variant.scrambled:
                break
        gain, score = float(gains.mean()), significance(gains)
        accepted, own_accepted = float(theirs[:, 1].mean()), float(ours[:, 1].mean())
        better = (
            gain >= _LEAST_GAIN
            and score >= _LEAST_SIGNIFICANCE
            # Being less sure of wrong guesses raises the likelihood too, and is no cure.
            and accepted > max(own_accepted, _NEXT_TO_NOTHING)
        )
        return _Outcome(
            variant, Trial(variant.setting, gain, score, better), accepted, own_accepted
        )

    def _replays(self, variant: Variant) -> Iterator[Replay]:
        compute = self._cache.compute
        weights = self._weights | reordered_heads(compute, self._file, variant)
        state = DraftState(compute, variant.spec, weights, self._setup, self._cache.size)
        for text in self._texts:
            yield Replay(state, text, self.width, variant.scrambled)


def _peak(values: list[float]) -> float | None:
    peak = float(np.max(values))
    return peak if math.isfinite(peak) else None


def _findings(summary: ProbeSummary, outcomes: list[_Outcome]) -> Iterator[Finding]:
    if summary.tokens_per_round < 1 + _NEXT_TO_NOTHING:
        yield rules.NO_ACCEPTANCE.finding(
            f"a round gives {summary.tokens_per_round:.2f} tokens, where plain decoding gives 1"
        )
    control, *others = outcomes
    if control.own_accepted <= _OVER_SCRAMBLED * control.accepted:
        yield rules.IGNORES_FEATURES.finding(
            f"{control.own_accepted:.2f} guesses a block are right, "
            f"and {control.accepted:.2f} with the features scrambled"
        )
    ranked = sorted((o for o in others if o.trial.better), key=lambda o: o.trial.gain)
    for best in reversed({outcome.variant.family: outcome for outcome in ranked}.values()):
        yield rules.SLIP.finding(
            f"it does better with {best.trial.setting}: the target's tokens are "
            f"{math.exp(best.trial.gain):.2f} times as likely, and {best.accepted:.2f} guesses "
            f"a block are right instead of {best.own_accepted:.2f}"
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
