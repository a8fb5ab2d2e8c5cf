"""Whether running the draft pays for a text."""

import math
from dataclasses import dataclass, replace

_LONGEST_PAUSE = 64
# Tokens a round that may go on finding out whether the draft has become useful.
_PROBE_SHARE = 0.003
# In tokens: what a draft may lose before it has won anything, and after it has won much.
_FIRST_CREDIT, _MOST_CREDIT = 1.0, 4.0


@dataclass
class Gate:
    """Closes once drafting has lost its credit, and reopens after ever longer pauses.

    A useful draft loses a little in most rounds and wins much in some, so a few losses say nothing.
    """

    credit: float = _FIRST_CREDIT
    pause: int = 0
    # The rounds that are left of the pause, and how many sequences shared the pass when it began.
    wait: int = 0
    callers: int = 0

    def is_open(self, callers: int) -> bool:
        """Whether to draft in this round. Rows get cheaper when a caller leaves."""
        return self.wait <= 0 or callers < self.callers

    def skip(self) -> None:
        """Count a round without the draft."""
        self.wait -= 1

    def record(self, gain: float, callers: int) -> None:
        """Count the tokens that a round's draft was expected to win, net of its cost."""
        self.credit = min(self.credit + gain, _MOST_CREDIT)
        if self.credit >= 0:
            self.wait = 0
            if self.credit >= _FIRST_CREDIT:
                self.pause = 0
            return
        affordable = math.ceil(-gain / _PROBE_SHARE)
        self.credit, self.pause = 0.0, min(3 * self.pause + 1, affordable, _LONGEST_PAUSE)
        self.wait, self.callers = self.pause, callers


@dataclass(frozen=True)
class Gates:
    """While the lookup is copying, the draft has less to add, so that is learnt apart."""

    novel: Gate
    copying: Gate

    def for_new_text(self) -> "Gates":
        """What was learnt, but with one early try."""
        return Gates(replace(self.novel, wait=0), replace(self.copying, wait=0))
