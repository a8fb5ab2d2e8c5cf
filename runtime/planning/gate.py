"""Whether running the draft pays for a text."""

import math
from dataclasses import dataclass, replace

_LONGEST_PAUSE = 64
# Tokens a round that may go on finding out whether the draft has become useful.
_PROBE_SHARE = 0.003
# The weight of the latest round: a rare one, after a pause, counts for more.
_WEIGHT, _PROBE_WEIGHT = 0.15, 0.4


@dataclass
class Gate:
    """Closes when drafting loses time, then reopens for one round after ever longer pauses."""

    gain: float = 0.0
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
        self.gain += (_PROBE_WEIGHT if self.pause else _WEIGHT) * (gain - self.gain)
        affordable = max(math.ceil(-self.gain / _PROBE_SHARE), 0)
        self.pause = min(3 * self.pause + 1, affordable, _LONGEST_PAUSE)
        self.wait, self.callers = self.pause, callers


@dataclass(frozen=True)
class Gates:
    """While the lookup is copying, the draft has less to add, so that is learnt apart."""

    novel: Gate
    copying: Gate

    def for_new_text(self) -> "Gates":
        """What was learnt, but with one early try."""
        return Gates(replace(self.novel, wait=0), replace(self.copying, wait=0))
