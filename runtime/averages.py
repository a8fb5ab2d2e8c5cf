"""Running estimates."""

from dataclasses import dataclass


@dataclass
class Average:
    """An exponential moving average, in which the newest sample has `weight`."""

    value: float
    weight: float

    def record(self, sample: float) -> None:
        """Count one sample."""
        self.value += self.weight * (sample - self.value)


class UsualTime:
    """How long something takes, stalls aside. It is 0 until it has been timed."""

    _WEIGHT = 0.3
    _LONGEST = 1.2

    def __init__(self) -> None:
        self.seconds = 0.0

    def record(self, seconds: float) -> float:
        """Count one timing, and return the new estimate."""
        known = self.seconds or seconds
        self.seconds = known + self._WEIGHT * (min(seconds, self._LONGEST * known) - known)
        return self.seconds
