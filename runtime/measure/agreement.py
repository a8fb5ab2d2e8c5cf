"""The live probe of a small model: how often it picks the target's token."""

from collections.abc import Iterator
from statistics import fmean

from ...formats.target_file import TargetFile
from ...validate.probe_summary import ProbeSummary
from ..checks import native_errors
from ..loading import load_alone
from ..target.model import LanguageModel
from .acceptance import acceptance_by_position
from .answers import PROBE_FIX, Answers
from .replay import Recording

_WIDTH = 8


def probe_small_model(draft: TargetFile, answers: Answers) -> ProbeSummary:
    """Its rounds on the first batch."""
    texts = answers.batch(0)
    lengths = [length for rounds in small_model_rounds(draft, answers, texts) for length in rounds]
    return ProbeSummary(
        prompts=len(texts),
        tokens=sum(lengths),
        width=_WIDTH,
        tokens_per_round=fmean(lengths),
        acceptance=acceptance_by_position(lengths, _WIDTH - 1),
        feature_peak=None,
        activation_peak=None,
        trials=[],
    )


def small_model_rounds(
    draft: TargetFile, answers: Answers, texts: list[Recording]
) -> list[list[int]]:
    """For each of `texts`, the rounds that greedy decoding would take, found by reading it."""
    model = load_alone(draft, answers.config)
    with native_errors(draft.path, "running it", PROBE_FIX):
        return [list(_rounds(_hits(model, text))) for text in texts]


def _hits(model: LanguageModel, text: Recording) -> list[bool]:
    """For each token of the answer but its first, whether the model would have guessed it."""
    vocab_size, slot, hits = model.weights.vocab_size, model.slots[0], []
    tokens = [min(token, vocab_size - 1) for token in text.tokens[:-1]]
    slot.clear()
    model.catch_up(slot, tokens, text.prompt_length)
    for start in range(text.prompt_length, len(tokens), _WIDTH):
        block = tokens[start : start + _WIDTH]
        for rows in model.feed(slot, block, len(block)):
            guesses = [model.context.likeliest(row, 1, vocab_size)[0][0] for row in range(rows)]
            hits += [guess == text.tokens[at] for at, guess in enumerate(guesses, start + 1)]
    return hits


def _rounds(hits: list[bool]) -> Iterator[int]:
    while hits:
        length = min([*hits[: _WIDTH - 1], False].index(False) + 1, len(hits))
        yield length
        hits = hits[length:]
