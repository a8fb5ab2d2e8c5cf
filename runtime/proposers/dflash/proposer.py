"""A DFlash draft as a proposer: a whole block of guesses from the target's hidden states."""

import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from ....cython_ext.context import Context
from ...options import MAX_WIDTH, Width
from ...sequence import Sequence
from ...target.slot import Bytes, Slot
from ..protocol import CHOICES, Choices, DraftBudget, Guesses, Proposal, Proposer, Read, give_up_on
from ..shortlist import Shortlist
from .block_size import BlockSize
from .model import DFlashModel, DraftCache

# The target reads up to twice this many rows again to fill a ring. A whole window takes minutes.
_READ_AGAIN = 64


class DFlash(Proposer):
    """Sequences of one `width` share a pass. A fixed width scores the whole head."""

    def __init__(self, model: DFlashModel, target_context: Context, path: Path) -> None:
        self.model, self._target_context, self._path = model, target_context, path
        self._block_size = BlockSize(min(model.spec.block_size, MAX_WIDTH))
        self._shortlists = [self._new_shortlist() for _ in model.caches]

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        by_width: defaultdict[Width, list[Sequence]] = defaultdict(list)
        for sequence in sequences:
            fixed = sequence.width != "auto"
            by_width[min(int(sequence.width), sequence.room + 1) if fixed else "auto"].append(
                sequence
            )
        guesses: dict[Sequence, Guesses] = {}
        usual_seconds = 0.0
        for width, group in by_width.items():
            if width == "auto":
                width = self._block_size.choose(budget)
                blocks, seconds = self.guess_blocks(group, width, CHOICES, self._head_rows(group))
                if blocks:
                    usual_seconds = self._block_size.record(width, blocks, seconds, budget)
            else:
                blocks, _ = self.guess_blocks(group, width, 1, 0)
            guesses |= {sequence: partial(_at_depth, block) for sequence, block in blocks.items()}
        return Proposal(guesses, usual_seconds)

    def accept(self, sequence: Sequence, rows: range) -> None:
        cache, start = self._cache(sequence), sequence.cached
        # A recurrent target may have gone further back than the draft had to.
        seen = max(cache.end - start, 0)
        if rows := rows[seen:]:
            positions = range(start + seen, start + seen + len(rows))
            cache.append(self._target_context.features(rows), positions)

    def fork(self, source: Slot, slot: Slot) -> None:
        self.model.caches[slot.index].copy_from(self.model.caches[source.index])

    def rewind(self, slot: Slot, length: int) -> int:
        cache = self.model.caches[slot.index]
        self._shortlists[slot.index] = self._new_shortlist()
        # The ring may have moved on from these rows, or the text may have run without the draft.
        # It starts anew at a multiple, as a piece of the prompt cache does.
        needed = cache.rewind(length, _READ_AGAIN + length % _READ_AGAIN)
        # A recurrent target may have to go back much further for them.
        return needed if length - slot.reachable(needed) <= 4 * _READ_AGAIN else length

    def wipe(self) -> None:
        self.model.wipe()

    def save_cells(self, slot: Slot, start: int, end: int) -> Bytes | None:
        cache = self.model.caches[slot.index]
        if cache.ring.end < end:
            cache.project()
        return cache.ring.save(start, end)

    def restore_cells(self, slot: Slot, start: int, tokens: list[int], read: Read) -> None:
        cache, end = self.model.caches[slot.index], start + len(tokens)
        oldest = len(slot.tokens) - cache.ring.capacity
        if max(cache.end, oldest) < end and (rows := read()) is not None:
            cache.project()
            cache.ring.restore(start, end, rows)

    def _head_rows(self, sequences: list[Sequence]) -> int:
        """How many leading rows of the head to score, or 0 for all."""
        shortlists = [self._shortlist(sequence) for sequence in sequences]
        for sequence, shortlist in zip(sequences, shortlists, strict=True):
            shortlist.follow(sequence.tokens)
        trim = self.model.can_trim_head and all(shortlist.useful for shortlist in shortlists)
        return shortlists[0].head_rows if trim else 0

    def _new_shortlist(self) -> Shortlist:
        return Shortlist(self._target_context.model.vocab_size)

    def _shortlist(self, sequence: Sequence) -> Shortlist:
        assert sequence.slot
        return self._shortlists[sequence.slot.index]

    def _cache(self, sequence: Sequence) -> DraftCache:
        assert sequence.slot
        return self.model.caches[sequence.slot.index]

    def guess_blocks(
        self, sequences: list[Sequence], width: int, choices: int, head_rows: int
    ) -> tuple[dict[Sequence, list[Choices]], float]:
        """The blocks that came out finite, and the seconds of their pass alone."""
        graph = self.model.blocks([self._cache(s) for s in sequences], width, head_rows)
        started = time.perf_counter()
        results = graph.propose(
            [sequence.tokens[-1] for sequence in sequences],
            [len(sequence.tokens) - 1 for sequence in sequences],
            choices,
            [self._shortlist(sequence).extra for sequence in sequences] if head_rows else None,
        )
        seconds, blocks = time.perf_counter() - started, {}
        for sequence, block in zip(sequences, results, strict=True):
            if block is None:
                self._cache(sequence).wipe()
                give_up_on(sequence, self._path)
            else:
                blocks[sequence] = block
        return blocks, seconds


def _at_depth(block: list[Choices], path: tuple[int, ...]) -> Choices:
    """A block position's choices do not depend on what was chosen before it."""
    return block[len(path)] if len(path) < len(block) else []
