"""The weights that a new draft starts from."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..formats.draft.inventory import tensor_shapes
from .model import DraftNetwork

# How far back the heads look at first, in turn. From the first masked position, that is at the
# anchor and at the newest features. Left to find these, attention takes hundreds of steps.
_DISTANCES = (1, 2, 1, 2, 1, 3, 1, 2)
# So many of RoPE's fastest frequencies tell them apart.
_FREQUENCIES = 8
_AIM, _SHARPNESS = 2.0, 1.5


def initial_weights(
    draft: DraftNetwork, features: Tensor, tokens: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By role, the weights and the size that each should grow to.

    `features` and `tokens` are a sample of the recording.
    """
    spec, generator = draft.spec, torch.Generator().manual_seed(0)
    weights, sizes = {}, {}
    for role, shape in tensor_shapes(spec).items():
        size = 1 / math.sqrt(shape[1]) if len(shape) == 2 else 1.0
        start = torch.randn(shape, generator=generator) if len(shape) == 2 else torch.ones(shape)
        # Targets' tables differ a hundredfold in size.
        if role.endswith((".o", ".down")):
            size *= 8 * spec.embedding_scale * root_mean_square(draft.embedding[tokens])
            start *= 1e-3
        elif role == "final_norm":
            size = 1.5 / math.sqrt(spec.hidden_size) / root_mean_square(draft.head[tokens])
        elif role.endswith(("q_norm", "k_norm")):
            start *= _SHARPNESS
        weights[role], sizes[role] = (size * start).to(draft.device), torch.tensor(size)

    masks = torch.full_like(tokens[::3], spec.mask_token_id)
    rows = torch.cat([features @ weights["fc"].T, draft.embedding[torch.cat([tokens, masks])]])
    _aim_heads(
        draft, weights, _common_direction(F.rms_norm(rows, rows.shape[1:], eps=spec.rms_eps))
    )
    return weights, sizes


def root_mean_square(values: Tensor) -> float:
    """Of all of them."""
    return float(values.float().square().mean().sqrt())


def _common_direction(rows: Tensor) -> Tensor:
    """A vector whose product with each row is near 1, which can stand in for a bias."""
    ridge = 0.1 * torch.eye(rows.shape[1], device=rows.device)
    return torch.linalg.solve(rows.T @ rows / len(rows) + ridge, rows.mean(0))


def _aim_heads(draft: DraftNetwork, weights: dict[str, Tensor], common: Tensor) -> None:
    """Add a constant to each query and key, which RoPE lines up at the head's distance."""
    spec = draft.spec
    pairs = torch.arange(spec.head_size // 2, device=draft.device)
    frequencies = spec.rope.theta ** (-pairs / len(pairs))
    lengths = _AIM * (pairs < _FREQUENCIES) * math.sqrt(spec.head_size / _FREQUENCIES)
    for layer in range(len(spec.layers)):
        queries, keys = (weights[f"layers.{layer}.{x}"].split(spec.head_size) for x in "qk")
        for head, (query, key) in enumerate(zip(queries, keys, strict=True)):
            for rows, distance in (query, _DISTANCES[head % len(_DISTANCES)]), (key, 0):
                angles = -distance * frequencies
                constant = torch.cat([lengths * angles.cos(), lengths * angles.sin()])
                rows.mul_(0.5).add_(constant.outer(common))
