"""The live probe of a draft that has no slips to try: how often it picks the target's token."""

from collections.abc import Iterator
from statistics import fmean

from ...validate.kinds import Draft
from ...validate.probe_summary import ProbeSummary
from ..checks import native_errors
from ..loading.drafts import load_proposer
from ..planning.rows import fixed_chain
from ..proposers.protocol import FREE, Proposer
from ..sequence import Sequence
from ..target.model import LanguageModel, Segment
from ..target.slot import shared_prefix
from .acceptance import acceptance_by_position
from .answers import PROBE_FIX, Answers
from .replay import Recording


def probe_proposer(draft: Draft, answers: Answers) -> ProbeSummary:
    """Its rounds on the first batch."""
    texts = answers.batch(0)
    lengths = [length for rounds in proposed_rounds(draft, answers, texts) for length in rounds]
    return ProbeSummary(
        prompts=len(texts),
        tokens=sum(lengths),
        width=draft.width,
        tokens_per_round=fmean(lengths),
        acceptance=acceptance_by_position(lengths, draft.width - 1),
        feature_peak=None,
        activation_peak=None,
        trials=[],
    )


def proposed_rounds(draft: Draft, answers: Answers, texts: list[Recording]) -> list[list[int]]:
    """For each of `texts`, the rounds that greedy decoding would take."""
    answers.target.wipe()
    proposer = load_proposer(draft, answers.target, answers.config)
    with native_errors(draft.file.path, "running it", PROBE_FIX):
        return [list(_rounds(draft, proposer, answers.target, text)) for text in texts]


def _rounds(
    draft: Draft, proposer: Proposer, target: LanguageModel, text: Recording
) -> Iterator[int]:
    sequence = Sequence(target.weights, text.job, draft.width, len(text.tokens), max_unread=0)
    slot = sequence.slot = target.slots[0]
    reads_states = bool(draft.taps(target.file))
    slot.clear()
    proposer.rewind(slot, 0)
    sequence.tokens.append(text.tokens[text.prompt_length])
    while ahead := text.tokens[len(sequence.tokens) :]:
        # Recorded states would not do, since a head may attend to the target's cache.
        while reads_states and (unread := sequence.tokens[sequence.cached : -1][: target.chunk]):
            target.run([Segment(slot, unread)])
            proposer.accept(sequence, range(len(unread)))
            slot.append(unread)
        guesses = proposer.propose([sequence], FREE).guesses.get(sequence)
        _, *chain = fixed_chain(sequence, guesses, draft.width)
        committed = ahead[: shared_prefix(chain, ahead) + 1]
        sequence.tokens += committed
        yield len(committed)
