"""An MTP or EAGLE-3 head, which keeps keys and values of its own for each text."""

import time

import numpy as np

from ....cython_ext.head_context import HeadContext
from ....formats.target.head import HeadFile
from ....validate.memory import AUTO_ROWS
from ...averages import UsualTime
from ...sequence import Sequence
from ...target.model import LanguageModel
from ...target.slot import Bytes, Slot
from ..protocol import DraftBudget, Proposal, Read
from ..stepwise import DraftChain
from .base import HeadProposer, States, slot_of
from .text import HeadText


class CachedHead(HeadProposer):
    """Its texts are never longer than the target's, so as many cells are enough."""

    saves_states = True

    def __init__(
        self, file: HeadFile, contexts: list[HeadContext], target: LanguageModel, taps: list[int]
    ) -> None:
        super().__init__(file, contexts, target, taps)
        self._is_eagle = file.kind == "eagle3"
        size = len(taps) * file.target_hidden_size if self._is_eagle else target.weights.state_size
        count = len(target.slots)
        pinned = contexts[0].sequences > count
        self._texts = [
            HeadText(
                [(c, Slot(c, index, count + index if pinned else None)) for c in contexts],
                shift=int(self._is_eagle),
                size=size,
            )
            for index in range(count)
        ]
        # Of catching up on one round of one text.
        self._reading_time = UsualTime()

    def accept(self, sequence: Sequence, rows: range) -> None:
        text = self._text(sequence)
        # Otherwise it was wiped while this sequence ran.
        if text.end == sequence.cached:
            features = self._target.context.features(rows, self._taps)
            text.append(features, slot_of(sequence).save_at)
            if len(text.waiting) > self.contexts[0].batch_size:
                self._read(text, sequence.tokens)

    def fork(self, source: Slot, slot: Slot) -> None:
        self._texts[slot.index].fork(self._texts[source.index], self.file.shares_cells)

    def rewind(self, slot: Slot, length: int) -> int:
        super().rewind(slot, length)
        text = self._texts[slot.index]
        needed = text.rewind(length)
        # A recurrent target cannot go back to just any position.
        while (reachable := slot.reachable(needed)) < needed:
            needed = text.rewind(reachable)
        return needed

    def wipe(self) -> None:
        for context in self.contexts:
            context.clear(zero=True)
        for text in self._texts:
            text.rewind(0)

    def save_cells(self, slot: Slot, start: int, end: int) -> Bytes | None:
        text = self._texts[slot.index]
        if text.cached + text.shift < end <= text.end:
            self._read(text, slot.tokens)
        return text.save_cells(start, end)

    def restore_cells(self, slot: Slot, start: int, tokens: list[int], read: Read) -> None:
        self._texts[slot.index].restore_cells(start, tokens, read)

    def save_state(self, slot: Slot, length: int) -> Bytes | None:
        features = self._texts[slot.index].features_at(length)
        return None if features is None else features.ravel().view(np.uint8)

    def restore_state(self, slot: Slot, length: int, state: Bytes) -> None:
        self._texts[slot.index].resume(length, state.view(np.float32)[None])

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        proposal = super().propose(sequences, budget)
        for sequence in sequences:
            self._text(sequence).drop_guesses()
        return proposal

    def catch_up(
        self, chains: list[DraftChain], budget: DraftBudget
    ) -> tuple[list[DraftChain], float]:
        self._states = {}
        for chain in chains:
            sequence, text = chain.sequence, self._text(chain.sequence)
            if text.end == len(sequence.tokens) - 1 and not chain.full:
                started, is_one_round = time.perf_counter(), len(text.waiting) <= AUTO_ROWS
                self._states[chain] = [self._read(text, sequence.tokens)]
                if is_one_round:
                    self._reading_time.record(time.perf_counter() - started)
        return list(self._states), len(self._states) * self._reading_time.seconds

    def place(self, chain: DraftChain, layer: int) -> int:
        """A later layer has yet to see the rows that earlier layers ran in this round."""
        text = self._text(chain.sequence)
        context, slot = text.layers[layer]
        tokens, seen = [chain.sequence.tokens[-1], *chain.path], len(slot.tokens) - text.cached
        if unread := tokens[seen:-1]:
            states = np.concatenate(self._states[chain][seen:-1])
            context.read(slot.index, unread, len(slot.tokens), states)
        slot.append(tokens[seen:])
        return len(slot.tokens) - 1

    def _read(self, text: HeadText, tokens: list[int]) -> States:
        """Cache the rows that wait, and return the state that goes with the next token."""
        states = self.contexts[0].encode(text.waiting) if self._is_eagle else text.waiting
        text.read(tokens, states)
        return states[-1:]

    def _text(self, sequence: Sequence) -> HeadText:
        return self._texts[slot_of(sequence).index]
