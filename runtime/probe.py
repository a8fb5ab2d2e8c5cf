"""The live probe: how well a draft guesses, and whether a known slip holds it back."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import numpy as np

from ..formats.errors import DFlashError, StrPath
from ..formats.weights import F16_MAX
from ..validate.findings import Finding
from ..validate.probe_summary import ProbeSummary
from ..validate.rules import probe as rules
from .acceptance import acceptance_by_position
from .checks import native_errors
from .loading import open_pair
from .options import THINKING, Request, Setup
from .prompts import prompt_tokens
from .replay import Recording, record
from .sample_prompts import PROMPTS
from .slips import Variant, slips
from .target_cache import TargetCache
from .trials import NEXT_TO_NOTHING, Tally, Trials

# Mostly what drafts are good at, since a slip can only show where there is something to lose.
# The later batches are answered only while some variant is undecided.
_BATCHES = (
    (*PROMPTS["code"][:3], *PROMPTS["arithmetic"][:3], *PROMPTS["explanation"][:2]),
    (*PROMPTS["code"][3:], *PROMPTS["arithmetic"][3:]),
    (*PROMPTS["summary"], *PROMPTS["advice"], *PROMPTS["writing"]),
)
_TOKENS = 80
_CONTEXT = 2048
_LEAST_BLOCKS = 24
# The features have to multiply the accepted guesses by this much.
_OVER_SCRAMBLED = 1.5
_NEAR_F16 = F16_MAX / 2
_FIX = "Validate it without --probe."


def probe_pair(
    draft: StrPath,
    target: StrPath,
    threads: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> tuple[ProbeSummary, list[Finding]]:
    """Record the target's answers once, then play them to the draft and to each variant of it."""
    target_file, file = open_pair(target, draft)
    assert file is not None
    control = Tally(Variant("control", "features scrambled", file.spec, scrambled=True))
    others = [Tally(variant) for variant in slips(file.spec, target_file)]
    layers = sorted({i for t in (control, *others) for i in t.variant.spec.target_layer_ids})
    setup = Setup(max(2, min(_CONTEXT, target_file.context_length)), threads=threads)
    cache = TargetCache(target_file, setup, layers, 1)

    def play(prompts: Sequence[str], tallies: list[Tally], least: int = 0) -> list[Recording]:
        done, total = itertools.count(1), len(prompts) + len(tallies)
        report = progress or (lambda *_: None)
        texts: list[Recording] = []
        for prompt in prompts:
            texts += _answer(cache, layers, prompt)
            report(next(done), total)
        if sum(len(text.anchors) for text in texts) < least:
            cause = "its answers to the built-in prompts are too short to judge a draft by"
            raise DFlashError(target_file.path, cause, "Try `dflash-gguf bench` on your own.")
        trials.turn_to(texts)
        for tally in tallies:
            trials.score(tally)
            report(next(done), total)
        return texts

    with native_errors(file.path, "running it", _FIX):
        trials = Trials(cache, file, setup)
        texts = play(_BATCHES[0], [control, *others], _LEAST_BLOCKS)
        lengths, peaks = trials.rounds()
        # Those that are decided go on too, so that the best is picked on equal terms.
        rivals = others
        for prompts in _BATCHES[1:]:
            rivals = [tally for tally in rivals if tally.promising]
            decided = {tally.variant.family for tally in rivals if tally.trial.better}
            if all(tally.variant.family in decided for tally in rivals):
                break
            play(prompts, rivals)
    features = [np.abs(text.features(file.spec.target_layer_ids)).max() for text in texts]
    summary = ProbeSummary(
        prompts=len(texts),
        tokens=sum(lengths),
        width=trials.width,
        tokens_per_round=fmean(lengths),
        acceptance=acceptance_by_position(lengths, trials.width - 1),
        feature_peak=_peak(features),
        activation_peak=_peak(peaks),
        trials=[tally.trial for tally in (control, *others)],
    )
    return summary, list(_findings(summary, control, others))


def _answer(cache: TargetCache, layers: list[int], prompt: str) -> Iterator[Recording]:
    """The recorded answer, unless the prompt does not fit."""
    # Most drafts are trained on answers without thinking.
    options = {THINKING: False} if cache.file.template_mentions(THINKING) else None
    request = Request(raw=cache.file.chat_template is None, template_options=options)
    tokens = prompt_tokens(cache.model, cache.file, prompt, request)
    if 0 < len(tokens) < cache.size:
        with native_errors(cache.file.path, "running it", _FIX):
            text = record(cache, layers, tokens, min(_TOKENS, cache.size - len(tokens)))
        yield text


def _peak(values: list[float]) -> float | None:
    peak = float(np.max(values))
    return peak if math.isfinite(peak) else None


def _findings(summary: ProbeSummary, control: Tally, others: list[Tally]) -> Iterator[Finding]:
    if summary.tokens_per_round < 1 + NEXT_TO_NOTHING:
        yield rules.NO_ACCEPTANCE.finding(
            f"a round gives {summary.tokens_per_round:.2f} tokens, where plain decoding gives 1"
        )
    own, scrambled = fmean(control.own_accepted), fmean(control.accepted)
    if own <= _OVER_SCRAMBLED * scrambled or not control.worse:
        yield rules.IGNORES_FEATURES.finding(
            f"{own:.2f} guesses a block are right, and {scrambled:.2f} with the features scrambled"
        )
    ranked = sorted((t for t in others if t.trial.better), key=lambda t: t.trial.gain)
    for best in {tally.variant.family: tally for tally in ranked}.values():
        yield rules.SLIP.finding(
            f"it does better with {best.trial.setting}: the target's tokens are "
            f"{math.exp(best.trial.gain):.2f} times as likely, and {fmean(best.accepted):.2f} "
            f"guesses a block are right instead of {fmean(best.own_accepted):.2f}"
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
