"""Muon (Jordan and others, 2024) for matrices, and Adam for the norms' weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM, _SQUARE_MOMENTUM = 0.9, 0.95
# A matrix is made orthogonal in bands of at most so many rows. Whole, that would cost more than
# the rest of a step.
_BAND = 192
# Of the Newton-Schulz iteration.
_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)
# The share of a matrix that fades, for each unit of the learning rate.
_DECAY = 0.1


class Muon:
    """`state` holds all that it has learnt. Products are computed in `dtype`."""

    def __init__(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._weights, self._dtype = weights, dtype
        self.state = {"steps": torch.zeros((), dtype=torch.int64)}
        for role, weight in weights.items():
            self.state[f"{role}.mean"] = torch.zeros_like(weight)
            if weight.ndim == 1:
                self.state[f"{role}.square"] = torch.zeros_like(weight)

    def step(
        self, gradients: Mapping[str, Tensor], rate: float, sizes: Mapping[str, Tensor]
    ) -> None:
        """Move each weight by about `rate` times the size that such weights have."""
        self.state["steps"] += 1
        steps = int(self.state["steps"])
        for role, weight in self._weights.items():
            gradient, mean = gradients[role], self.state[f"{role}.mean"]
            mean.lerp_(gradient, 1 - _MOMENTUM)
            if weight.ndim == 2:
                update = orthogonal(gradient.lerp(mean, _MOMENTUM).to(self._dtype))
                weight *= 1 - _DECAY * rate
                scale = math.sqrt(max(weight.shape))
            else:
                square = self.state[f"{role}.square"]
                square.lerp_(gradient.square(), 1 - _SQUARE_MOMENTUM)
                update = mean / (square.sqrt() + 1e-12)
                scale = math.sqrt(1 - _SQUARE_MOMENTUM**steps) / (1 - _MOMENTUM**steps)
            weight.sub_(update, alpha=rate * scale * float(sizes[role]))


def orthogonal(matrix: Tensor) -> Tensor:
    """With the singular values of each band brought near 1. Bands run along the longer side."""
    if len(matrix) > matrix.shape[1]:
        return orthogonal(matrix.T.contiguous()).T
    rows = max(size for size in range(1, _BAND + 1) if len(matrix) % size == 0)
    x = matrix.unflatten(0, (-1, rows))
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.flatten(0, 1)
