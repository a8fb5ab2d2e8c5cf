"""RoPE scaling as one divisor for each frequency."""

import math

import numpy as np
from numpy.typing import NDArray

from ....formats.draft.spec import Rope


def frequency_divisors(rope: Rope) -> NDArray[np.float32]:
    """What each of the `dims / 2` frequencies is divided by."""
    count = rope.dims // 2
    if (yarn := rope.yarn) is None:
        return np.full(count, rope.factor, np.float32)

    def pair_that_turns(times: float) -> float:
        return count * math.log(yarn.original_context / (math.tau * times)) / math.log(rope.theta)

    first, last = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    ramp = np.clip((np.arange(count) - first) / (last - first or 1e-3), 0, 1)
    return np.asarray(1 / (1 - ramp + ramp / rope.factor), np.float32)
