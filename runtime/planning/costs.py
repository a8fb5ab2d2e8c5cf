"""Learning what a pass costs on this machine, by its number of rows."""

import math

import numpy as np

from ...formats.target.memory import ExpertUse
from ..averages import Average

# Variances, all of a logarithm of time.
_NOISE = 0.08**2
_DRIFT = 0.03**2
_BEND = 0.005**2
_REBUILD = 0.05**2
_WELL_KNOWN = 16
# Neighbouring tokens tend to the same experts, so the prior counts this share of what chance adds.
_NEW_EXPERTS = 0.5
# Past the rows that memory's time hides, a pass costs this much and a prompt's row for each.
_BESIDES_ROWS = 0.2
# A stall must not make rows look so dear that they are never tried.
_DEAREST_GUESSED_ROW = 0.35


class PassCosts:
    """A Kalman filter over the log of each row count's time, and of a rebuilt graph's surcharge.

    Machines drift, and all counts drift together, so one pass of any size informs them all.
    The prior is hopeful about wide passes: that gets them tried, and so corrected. But it knows
    that in a mixture each further row wakes more experts, and what a row of the first prompt took.
    Costs are in passes of one row.
    """

    def __init__(self, max_rows: int, experts: ExpertUse) -> None:
        self.max_rows = max_rows
        rows = np.arange(1, max_rows + 1)
        octaves = np.log2(rows)
        woken = (1 - (1 - experts.chosen) ** rows) / experts.chosen
        prior = 1 + 0.04 * (rows - 1) + _NEW_EXPERTS * experts.of_pass * (woken - 1)
        # The last entry is the surcharge.
        self._mean = np.append(np.log(prior), 0)
        self._covariance = np.pad(
            100
            + 0.2**2 * np.outer(octaves, octaves)
            + 0.15**2 * np.minimum.outer(octaves, octaves)
            + 0.02**2 * np.eye(max_rows),
            (0, 1),
        )
        self._covariance[-1, -1] = _REBUILD
        self._wander = np.pad(_DRIFT + _BEND * np.minimum.outer(rows, rows), (0, 1))
        self.passes = 0
        self._seen = [0] * max_rows
        self._prompt_row = Average(0.2, weight=0.3)
        self._read_a_prompt = False
        self._relative: list[float] = []
        # What libllama takes to build its graph again, as it does whenever a pass's shape changes.
        self.rebuild = 0.0
        self._publish()

    @property
    def one_row(self) -> float:
        """Seconds for a pass of one row."""
        return math.exp(self._mean[0])

    @property
    def prompt_row(self) -> float:
        """The cost of each row of a long pass."""
        return self._prompt_row.value

    def of(self, rows: int) -> float:
        """The cost of a pass."""
        if rows <= self.max_rows:
            return self._relative[rows - 1]
        return self._relative[-1] + (rows - self.max_rows) * self.prompt_row

    def record_prompt(self, rows: int, seconds: float) -> None:
        """Count one timed pass that read a prompt."""
        if not self.passes or rows < self.max_rows:
            return
        row = min(seconds / self.one_row / rows, 1)
        if self._read_a_prompt:
            self._prompt_row.record(row)
            return
        self._read_a_prompt, self._prompt_row.value = True, row
        if not any(self._seen[1:]):
            counts = np.arange(1, self.max_rows + 1)
            computed = np.log(_BESIDES_ROWS + min(row, _DEAREST_GUESSED_ROW) * counts)
            self._mean[:-1] = np.maximum(self._mean[:-1], self._mean[0] + computed)
            self._publish()

    def record(self, rows: int, seconds: float, rebuilt: bool = False) -> None:
        """Count one timed pass that decoded."""
        if rows > self.max_rows or seconds <= 0:
            return
        self.passes += 1
        self._seen[rows - 1] += 1
        # An update costs a small model 1% of its round, so a well-known count skips most.
        if self._seen[rows - 1] > _WELL_KNOWN and self.passes % 5:
            return
        self._covariance += self._wander
        parts = [rows - 1, -1] if rebuilt else [rows - 1]
        column = self._covariance[parts].sum(axis=0)
        variance = column[parts].sum() + _NOISE
        # A stall says nothing about the rows.
        limit = 2 * math.sqrt(variance)
        surprise = max(-limit, min(limit, math.log(seconds) - self._mean[parts].sum()))
        self._mean += column * (surprise / variance)
        self._covariance -= column[:, None] * (column / variance)
        self._publish()

    def _publish(self) -> None:
        costs = np.exp(self._mean[:-1] - self._mean[0])
        # One stall could keep a count from ever being tried again. So until it is well known, it
        # costs no more than its neighbours suggest.
        between = np.minimum(costs[1:-1], (costs[:-2] + costs[2:]) / 2)
        on_trial = [0 < seen < _WELL_KNOWN for seen in self._seen[1:-1]]
        costs[1:-1] = np.where(on_trial, between, costs[1:-1])
        self._relative = np.maximum.accumulate(costs).tolist()
        self.rebuild = max(math.expm1(self._mean[-1]), 0)
