"""Deciding whether to run the draft, and on how long a block."""

import math

_SHORT_PAUSE = 20
_LONGEST_PAUSE = 64
# Tokens a round that may go on finding out whether the draft has become useful.
_PROBE_SHARE = 0.005
_FULL_BLOCK_EVERY = 12


class Gate:
    """Closes when drafting loses time, then reopens for one round after ever longer pauses."""

    def __init__(self) -> None:
        self._gain = 0.1
        self._pause = 0
        self._wait = 0

    @property
    def idle(self) -> bool:
        """Whether drafting has lost time for more than a moment."""
        return self._pause > _SHORT_PAUSE

    def waits(self) -> bool:
        """Whether this round goes without the draft, as one of a pause."""
        self._wait -= 1
        return self._wait >= 0

    def record(self, gain: float) -> None:
        """Count the tokens that a round's draft was expected to win, net of its cost."""
        self._gain += (0.4 if self._pause else 0.15) * (gain - self._gain)
        affordable = max(math.ceil(-self._gain / _PROBE_SHARE), 0)
        self._pause = min(3 * self._pause + 1, affordable, _LONGEST_PAUSE)
        self._wait = self._pause


class BlockChoice:
    """Halves the block while its tail earns less than it costs."""

    def __init__(self, block_size: int) -> None:
        self._widths = [block_size]
        while self._widths[-1] >= 8:
            self._widths.append((self._widths[-1] + 1) // 2)
        # In passes of one row. A width that was never timed looks free, and so gets tried.
        self.costs = dict.fromkeys(self._widths, 0.0)
        self._earnings = [0.0] * (block_size + 1)
        self._rounds = 0

    def choose(self, rate: float) -> int:
        """The block's width, when a pass of one row is worth `rate` tokens."""
        self._rounds += 1
        if self._rounds % _FULL_BLOCK_EVERY == 1:
            return self._widths[0]
        return max(self._widths, key=lambda w: sum(self._earnings[:w]) - rate * self.costs[w])

    def record(self, width: int, cost: float, earnings: list[float]) -> None:
        """Count a block's cost, and what the rows at each depth were expected to earn."""
        known = self.costs[width] or cost
        # Building a graph, or catching up after a pause, is no part of a usual block's cost.
        self.costs[width] = known + 0.3 * (min(cost, 1.2 * known) - known)
        for depth in range(width):
            self._earnings[depth] += 0.15 * (earnings[depth] - self._earnings[depth])
