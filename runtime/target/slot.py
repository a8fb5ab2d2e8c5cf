"""One text's part of a model's cache, and the ways to roll it back."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...cython_ext.context import Context
from ...cython_ext.decoder import Decoder

# A recurrent state, and how many of the text's tokens it has seen.
Checkpoint = tuple[NDArray[np.uint8], int]


def shared_prefix(first: list[int], second: list[int]) -> int:
    """How many leading tokens the two have in common."""
    length = min(len(first), len(second))
    # Long texts mostly part near their ends, and whole lists compare much faster.
    start = max(length - 32, 0)
    if first[:start] != second[:start]:
        start = 0
    return next((at for at in range(start, length) if first[at] != second[at]), length)


class Slot:
    """libllama's sequence `index`. It rolls back by dropping K/V cells.

    libllama gives cells behind a sliding window to other sequences, unless two share them. So such
    a model's slots each have a second sequence id, the `pin`.
    """

    def __init__(self, context: Context | Decoder, index: int, pin: int | None = None) -> None:
        self.index = index
        self.tokens: list[int] = []
        # The length at which it saves its state, if it has any to save.
        self.checkpoint_at = 0
        self._context, self._pin = context, pin

    def expect_rewind(self, length: int) -> None:
        """Prepare for a `rewind` to `length` or beyond, which the text has yet to reach."""

    def expect_rollback(self, rows: int) -> None:
        """Prepare for a pass of `rows` rows, of which only the first is certain."""

    def append(self, tokens: list[int]) -> None:
        """Count `tokens`, which the last pass ran, as part of the text."""
        start = len(self.tokens)
        self.tokens += tokens
        if self._pin is not None:
            self._context.share(self.index, self._pin, start, len(self.tokens))

    def keep(self, tokens: list[int], count: int) -> None:
        """Keep `count` of the `tokens` that the last pass ran. If the cache cannot, it has less."""
        if count == len(tokens) or self._context.truncate(self.index, len(self.tokens) + count):
            self.append(tokens[:count])
        else:
            self.clear()

    def reachable(self, length: int) -> int:
        """How many tokens `rewind` would keep."""
        return length

    def fork(self, source: Self, length: int) -> None:
        """Hold at most `length` leading tokens of the text in `source`, in the same cells."""
        self.clear()
        self._context.share(source.index, self.index, 0, length)
        self.append(source.tokens[:length])

    def rewind(self, length: int) -> int:
        """Keep at most `length` tokens, and return how many the cache could keep."""
        if length < len(self.tokens) and not self._truncate(length):
            self.clear()
        return len(self.tokens)

    def clear(self) -> None:
        """Forget the text."""
        self._truncate(0)

    def _truncate(self, length: int) -> bool:
        if self._pin is not None:
            self._context.truncate(self._pin, length)
        del self.tokens[length:]
        return self._context.truncate(self.index, length)


class RecurrentSlot(Slot):
    """Rolls back a short pass by libllama's snapshots, and anything else by a checkpoint."""

    _context: Context

    def __init__(self, context: Context, index: int, shares_cells: bool) -> None:
        super().__init__(context, index)
        self._shares_cells = shares_cells
        self._checkpoint: Checkpoint | None = None
        self._before_pass: Checkpoint | None = None

    def expect_rewind(self, length: int) -> None:
        self.checkpoint_at = length

    def expect_rollback(self, rows: int) -> None:
        self._before_pass = self._save() if rows > self._context.snapshots + 1 else None

    def append(self, tokens: list[int]) -> None:
        super().append(tokens)
        self._before_pass = None
        if len(self.tokens) == self.checkpoint_at:
            self._checkpoint = self._save()

    def keep(self, tokens: list[int], count: int) -> None:
        if self._before_pass and count < len(tokens):
            self._restore(self._before_pass)
        else:
            super().keep(tokens, count)

    def reachable(self, length: int) -> int:
        if length >= len(self.tokens):
            return length
        checkpoint = self._checkpoint_within(length)
        return checkpoint[1] if checkpoint else 0

    def fork(self, source: Self, length: int) -> None:
        self.clear()
        if checkpoint := source._checkpoint_within(length):
            # The whole text, since some caches abort on a part of one. Restoring then cuts it.
            if self._shares_cells:
                self._context.share(source.index, self.index, 0, -1)
            else:
                state = self._context.save_state(source.index, whole=True)
                self._context.restore_state(self.index, state, whole=True)
            self.tokens, self._checkpoint = source.tokens[: checkpoint[1]], checkpoint
            self._restore(checkpoint)

    def rewind(self, length: int) -> int:
        if length < len(self.tokens):
            self._restore(self._checkpoint_within(length))
        return len(self.tokens)

    def clear(self) -> None:
        super().clear()
        self._checkpoint = self._before_pass = None

    def _checkpoint_within(self, length: int) -> Checkpoint | None:
        return self._checkpoint if self._checkpoint and self._checkpoint[1] <= length else None

    def _save(self) -> Checkpoint:
        return self._context.save_state(self.index), len(self.tokens)

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint and checkpoint[1]:
            state, length = checkpoint
            self._context.restore_state(self.index, state)
            if self._truncate(length):
                return
        self.clear()
