"""Learning what a pass costs on this machine, by its number of rows."""

import math

import numpy as np

# Variances, all of a logarithm of time.
_NOISE = 0.08**2
_DRIFT = 0.03**2
_RESHAPE = 0.005**2
_WELL_KNOWN = 16


class PassCosts:
    """A Kalman filter over the log of each width's time.

    Machines drift, and all widths drift together, so one pass at any width informs them all.
    The prior is hopeful about wide passes: that gets them tried, and so corrected.
    """

    def __init__(self, max_rows: int) -> None:
        rows = np.arange(1, max_rows + 1)
        self._mean = np.log(1 + 0.04 * (rows - 1))
        octaves = np.log2(rows)
        self._covariance = (
            100
            + 0.2**2 * np.outer(octaves, octaves)
            + 0.15**2 * np.minimum.outer(octaves, octaves)
            + 0.02**2 * np.eye(max_rows)
        )
        self._wander = _DRIFT + _RESHAPE * np.minimum.outer(rows, rows)
        self.passes = 0
        self._seen = [0] * max_rows
        # Each width's time over that of one row; index 0 is unused.
        self.relative: list[float] = []
        self._publish()

    @property
    def one_row(self) -> float:
        """Seconds for a pass of one row."""
        return math.exp(self._mean[0])

    def record(self, rows: int, seconds: float) -> None:
        """Count one timed pass."""
        if rows > len(self._mean) or seconds <= 0:
            return
        self.passes += 1
        self._seen[rows - 1] += 1
        # An update costs a small model 1% of its round, so a well-known width skips most.
        if self._seen[rows - 1] > _WELL_KNOWN and self.passes % 5:
            return
        self._covariance += self._wander
        column = self._covariance[rows - 1].copy()
        variance = column[rows - 1] + _NOISE
        # A stall says nothing about the width.
        limit = 2 * math.sqrt(variance)
        surprise = max(-limit, min(limit, math.log(seconds) - self._mean[rows - 1]))
        self._mean += column * (surprise / variance)
        self._covariance -= column[:, None] * (column / variance)
        self._publish()

    def _publish(self) -> None:
        self.relative = [0.0, *np.exp(np.maximum.accumulate(self._mean) - self._mean[0]).tolist()]
