"""What a head with a cache of its own holds of one text."""

from typing import Self

import numpy as np

from ....cython_ext.head_context import HeadContext
from ....formats.errors import NativeError
from ...target.slot import Bytes, Slot
from ..protocol import Read
from .base import States


class HeadText:
    """Each of its rows pairs a token with the target's state at the token before.

    An MTP head puts that row at the token's position, and gives the first token zeros. EAGLE-3 puts
    it one position earlier, which is its `shift`. Rows wait until they are needed, so a head that
    is not asked to guess costs little. The newest state always waits, since its token may change.
    """

    def __init__(self, layers: list[tuple[HeadContext, Slot]], shift: int, size: int) -> None:
        """`size` is that of a row of features."""
        self.layers, self.shift = layers, shift
        self._empty = np.zeros((1 - shift, size), np.float32)
        # The rows in every layer's cache, guesses aside, and the features of those after them.
        self.cached, self.waiting = 0, self._empty
        # For each length to which a recurrent target can go back, its last token's features.
        self._saved: dict[int, States] = {}

    @property
    def end(self) -> int:
        """The position of the target's row that it needs next."""
        return self.cached + len(self.waiting) - 1 + self.shift

    def append(self, features: States, save_at: list[int]) -> None:
        """Take the target's next rows."""
        self.waiting = np.concatenate([self.waiting, features])
        if self.end in save_at:
            self._saved = self._saved | {self.end: features[-1:].copy()}

    def read(self, tokens: list[int], states: States) -> None:
        """Cache all waiting rows but the last. They are of the text `tokens`, and have `states`."""
        start = self.cached + self.shift
        unread = tokens[start : start + len(states) - 1]
        for context, slot in self.layers if unread else ():
            context.read(slot.index, unread, self.cached, states[:-1])
            slot.append(unread)
        self.cached, self.waiting = self.cached + len(unread), self.waiting[-1:].copy()

    def drop_guesses(self) -> None:
        """Rows that last come from the target's states, and not from the head's own."""
        for _, slot in self.layers:
            if slot.rewind(self.cached) < self.cached:
                raise NativeError("its head's cache could not be rolled back")

    def rewind(self, length: int) -> int:
        """Keep what holds for any text that goes on after `length` tokens, and return `end`."""
        self._saved = {at: features for at, features in self._saved.items() if at <= length}
        valid = length - self.shift
        if not length:
            self.cached, self.waiting = 0, self._empty
        elif valid >= self.cached:
            self.waiting = self.waiting[: valid - self.cached + 1]
        elif length in self._saved:
            self.cached, self.waiting = valid, self._saved[length]
        else:
            # The last token's state is gone, so the target has to run that token again.
            self.cached, self.waiting = valid, self._empty[:0]
        self.drop_guesses()
        return self.end

    def fork(self, source: Self, shares_cells: bool) -> None:
        """Hold the same text as `source`, in the same cells or in copies."""
        for (context, slot), (_, other) in zip(self.layers, source.layers, strict=True):
            slot.clear()
            if shares_cells:
                slot.fork(other, source.cached)
            elif source.cached:
                state = context.save_state(other.index, whole=True)
                context.restore_state(slot.index, state, whole=True)
                slot.append(other.tokens)
        self.cached, self.waiting, self._saved = source.cached, source.waiting, source._saved

    def save_cells(self, start: int, end: int) -> Bytes | None:
        """Every layer's rows for the tokens at those positions, if it has cached them."""
        first, last = max(start - self.shift, 0), end - self.shift
        parts = [slot.save_cells(first, last) for _, slot in self.layers]
        held = [part for part in parts if part is not None]
        return np.concatenate(held) if len(held) == len(parts) else None

    def restore_cells(self, start: int, tokens: list[int], read: Read) -> None:
        """Add what `save_cells` gave for `tokens`, if that goes on from its own rows."""
        first, last = max(start - self.shift, 0), start + len(tokens) - self.shift
        if first <= self.cached < last and (cells := read()) is not None:
            for context, slot in self.layers:
                own, cells = np.split(cells, [(last - first) * (context.cell_bytes or 0)])
                slot.restore_cells(first, tokens[first - last :], own)
            self.cached, self.waiting = last, self._empty[:0]

    def features_at(self, length: int) -> States | None:
        """Those of the last of `length` tokens, if it has them."""
        is_newest = length == self.end and len(self.waiting)
        return self.waiting[-1:].copy() if is_newest else self._saved.get(length)

    def resume(self, length: int, features: States) -> None:
        """Take what `features_at` gave, so that a `rewind` to `length` needs no pass."""
        self._saved = self._saved | {length: features}
        if self.cached == length - self.shift:
            self.waiting = features
