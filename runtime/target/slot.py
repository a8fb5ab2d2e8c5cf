"""One text's part of a model's cache, and the ways to roll it back."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...cython_ext.context import Context
from ...cython_ext.decoder import Decoder

Bytes = NDArray[np.uint8]
# A recurrent state, and how many of the text's tokens it has seen.
SavedState = tuple[Bytes, int]
# In tokens. Reading so few again costs less than the extra pass that saving a state takes.
_LEAST_GAP = 16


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
        # The lengths at which it saves its state, if it has any to save. A pass must end there.
        self.save_at: list[int] = []
        self._context, self._pin = context, pin

    def expect_rewind(self, *lengths: int) -> None:
        """Prepare for a `rewind` to any of `lengths` or a little beyond, the likeliest first."""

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

    def save_cells(self, start: int, end: int) -> Bytes | None:
        """The keys and values of those positions, if they can be copied out."""
        assert isinstance(self._context, Context)
        return self._context.save_cells(self.index, start, end)

    def restore_cells(self, start: int, tokens: list[int], cells: Bytes) -> None:
        """Add what it lacks of `tokens`, which begin at `start`, from their saved `cells`."""
        assert isinstance(self._context, Context)
        skip = len(self.tokens) - start
        self._context.restore_cells(self.index, start, tokens, skip, cells)
        # Not a subclass's: no pass has run, so there is no state to save.
        Slot.append(self, tokens[skip:])

    def _truncate(self, length: int) -> bool:
        if self._pin is not None:
            self._context.truncate(self._pin, length)
        del self.tokens[length:]
        return self._context.truncate(self.index, length)


class RecurrentSlot(Slot):
    """Rolls back a short pass by libllama's snapshots, and anything else to a saved state."""

    _context: Context

    def __init__(self, context: Context, index: int, shares_cells: bool) -> None:
        super().__init__(context, index)
        # How many states it keeps. Forks share them.
        self.most_saved = 1
        self._shares_cells = shares_cells
        self._expected: tuple[int, ...] = ()
        # By length.
        self._saved: dict[int, Bytes] = {}
        self._before_pass: SavedState | None = None

    def expect_rewind(self, *lengths: int) -> None:
        self._expected, self.save_at = lengths, list(lengths[:1])
        for length in lengths[1:]:
            is_near = any(0 <= length - other < _LEAST_GAP for other in self.save_at)
            if length >= len(self.tokens) + _LEAST_GAP and not is_near:
                self.save_at.append(length)
        del self.save_at[self.most_saved :]

    def expect_rollback(self, rows: int) -> None:
        self._before_pass = self._save() if rows > self._context.snapshots + 1 else None

    def append(self, tokens: list[int]) -> None:
        super().append(tokens)
        self._before_pass = None
        if len(self.tokens) in self.save_at:
            self._remember(self._save())

    def keep(self, tokens: list[int], count: int) -> None:
        if self._before_pass and count < len(tokens):
            self._restore(self._before_pass)
        else:
            super().keep(tokens, count)

    def reachable(self, length: int) -> int:
        return length if length >= len(self.tokens) else self._nearest(length)

    def fork(self, source: Self, length: int) -> None:
        self.clear()
        if saved := source._saved_within(length):
            # The whole text, since some caches abort on a part of one. Restoring then cuts it.
            if self._shares_cells:
                self._context.share(source.index, self.index, 0, -1)
            else:
                state = self._context.save_state(source.index, whole=True)
                self._context.restore_state(self.index, state, whole=True)
            self.tokens, self._saved = source.tokens[: saved[1]], source._saved.copy()
            self._restore(saved)

    def rewind(self, length: int) -> int:
        if length < len(self.tokens):
            self._restore(self._saved_within(length))
        return len(self.tokens)

    def clear(self) -> None:
        super().clear()
        self._saved, self._before_pass = {}, None

    @property
    def saved_lengths(self) -> list[int]:
        """Those at which it has saved its state."""
        return list(self._saved)

    def state_at(self, length: int) -> Bytes:
        """Its state at one of the `saved_lengths`, or at its text's end."""
        return self._saved[length] if length in self._saved else self._save()[0]

    def resume(self, saved: SavedState) -> None:
        """After `restore_cells`, go on from the state that belongs to some of them."""
        self._restore(saved)
        if self.tokens:
            self._expected = (saved[1],)
            self._remember(saved)

    def drop_restored(self, length: int) -> None:
        """After `restore_cells`, go back to the `length` that its own state has seen."""
        if not self._truncate(length):
            self.clear()

    def _remember(self, saved: SavedState) -> None:
        self._saved[saved[1]] = saved[0]
        if len(self._saved) > self.most_saved:
            del self._saved[self._least_useful()]

    def _nearest(self, length: int) -> int:
        return max((saved for saved in self._saved if saved <= length), default=0)

    def _saved_within(self, length: int) -> SavedState | None:
        return (self._saved[nearest], nearest) if (nearest := self._nearest(length)) else None

    def _least_useful(self) -> int:
        """The state that no expected rewind needs, and that is closest to the one before it."""
        needed = [self._nearest(length) for length in self._expected]

        def use(length: int) -> tuple[int, int]:
            rank = len(needed) - needed.index(length) if length in needed else 0
            return rank, length - self._nearest(length - 1)

        return min(self._saved, key=use)

    def _save(self) -> SavedState:
        return self._context.save_state(self.index), len(self.tokens)

    def _restore(self, saved: SavedState | None) -> None:
        if saved and saved[1]:
            state, length = saved
            self._context.restore_state(self.index, state)
            self._saved = {at: kept for at, kept in self._saved.items() if at <= length}
            if self._truncate(length):
                return
        self.clear()
