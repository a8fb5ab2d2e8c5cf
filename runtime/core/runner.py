"""One pass of the target: run the batch, sample, and drop the rejected rows."""

import time

from ...formats.errors import DFlashError
from ..proposers.protocol import Proposer
from ..target.model import LanguageModel
from .batch import Batch, Entry, Outcome, Verdict


def run_batch(target: LanguageModel, draft: Proposer | None, batch: Batch) -> Outcome:
    """Extend every sequence of `batch`, and leave the caches with just their accepted rows."""
    started = time.perf_counter()
    target.context.set_capture(any(entry.sequence.uses_draft for entry in batch))
    first_rows = target.run([entry.segment for entry in batch])
    verdicts, lengths = [], []
    for entry, first_row in zip(batch, first_rows, strict=True):
        verdict = _sample(target, entry, first_row)
        verdicts.append(verdict)
        slot, tree = entry.segment.slot, entry.segment.tree
        if draft and entry.sequence.uses_draft:
            draft.accept(slot, [first_row + node for node in verdict.path])
        lengths.append(len(slot.tokens) + len(verdict.path))
        slot.keep(tree, verdict.path)
    # Only now, since this overwrites the pass's logits and snapshots.
    for entry, length in zip(batch, lengths, strict=True):
        target.catch_up(entry.segment.slot, entry.sequence.tokens, length)
    return Outcome(verdicts, time.perf_counter() - started)


def _sample(target: LanguageModel, entry: Entry, first_row: int) -> Verdict:
    """Draw the target's token at each node, and descend while a child guessed it."""
    sequence, tree = entry.sequence, entry.segment.tree
    path = list(range(len(tree.tokens))) if entry.is_prompt else [0]
    if len(entry.segment.slot.tokens) + len(path) < len(sequence.tokens):
        return Verdict(path, [])
    tokens: list[int] = []
    while True:
        try:
            tokens.append(sequence.sampler.choose(target.context, first_row + path[-1]))
        except DFlashError as error:
            # A copy, since its traceback would keep the models loaded.
            sequence.error = DFlashError(error.subject, error.cause, error.fix)
            return Verdict(path, tokens, len(tokens))
        sequence.suspect = False
        child = tree.child(path[-1], tokens[-1])
        if child is None or child >= len(tree.tokens) - entry.filler:
            return Verdict(path, tokens, len(tokens) - 1)
        if sequence.sampler.ended or not sequence.room:
            return Verdict(path, tokens, len(tokens))
        path.append(child)
