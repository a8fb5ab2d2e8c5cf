"""One pass of the target: run the batch, sample, and drop the rejected rows."""

import time

from ...formats.errors import DFlashError
from ..batch import Batch, Entry, Outcome, Verdict
from ..proposers.protocol import Proposer
from ..target.model import LanguageModel


def run_batch(target: LanguageModel, draft: Proposer | None, batch: Batch) -> Outcome:
    """Extend every sequence of `batch`, and leave the caches with just their accepted rows."""
    started = time.perf_counter()
    target.context.set_capture(bool(draft) and any(e.sequence.uses_draft for e in batch))
    for entry in batch:
        if not entry.is_prompt:
            entry.segment.slot.expect_rollback(len(entry.segment.tokens))
    first_rows = target.run([entry.segment for entry in batch])
    verdicts, lengths = [], []
    for entry, first_row in zip(batch, first_rows, strict=True):
        if entry.is_prompt and entry.sequence.scoring:
            _score_prompt(target, entry, first_row)
        verdict = _sample(target, entry, first_row)
        verdicts.append(verdict)
        slot = entry.segment.slot
        if draft and entry.sequence.uses_draft:
            draft.accept(entry.sequence, range(first_row, first_row + verdict.kept))
        lengths.append(len(slot.tokens) + verdict.kept)
        slot.keep(entry.segment.tokens, verdict.kept)
    # Only now, since this overwrites the pass's logits and snapshots.
    for entry, length in zip(batch, lengths, strict=True):
        target.catch_up(entry.segment.slot, entry.sequence.tokens, length)
    return Outcome(verdicts, time.perf_counter() - started)


def _score_prompt(target: LanguageModel, entry: Entry, first_row: int) -> None:
    """Each row of a chunk gives the logprob of the prompt's next token."""
    sequence, start = entry.sequence, len(entry.segment.slot.tokens)
    end = min(start + len(entry.segment.tokens), sequence.prompt_length - 1)
    for position in range(len(sequence.prompt_scores), end):
        row, token = first_row + position - start, sequence.tokens[position + 1]
        scores = target.context.logprobs(row, token, sequence.params.logprobs or 0)
        sequence.prompt_scores.append(scores)


def _sample(target: LanguageModel, entry: Entry, first_row: int) -> Verdict:
    """Draw the target's token at each row, for as long as the next row guessed it."""
    sequence, rows = entry.sequence, entry.segment.tokens
    kept = len(rows) if entry.is_prompt else 1
    if len(entry.segment.slot.tokens) + kept < len(sequence.tokens):
        return Verdict(kept, [])
    tokens: list[int] = []
    while True:
        try:
            tokens.append(sequence.sampler.choose(target.context, first_row + kept - 1))
        except DFlashError as error:
            # A copy, since its traceback would keep the models loaded.
            sequence.error = DFlashError(error.subject, error.cause, error.fix)
            return Verdict(kept, tokens, len(tokens))
        sequence.suspect = False
        if kept == len(rows) - entry.filler or rows[kept] != tokens[-1]:
            return Verdict(kept, tokens, len(tokens) - 1)
        if sequence.sampler.ended or not sequence.room:
            return Verdict(kept, tokens, len(tokens))
        kept += 1
