"""A DFlash draft in PyTorch, run for many neighbouring anchors at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..formats.draft.spec import DraftSpec, Layer
from ..formats.gguf.weights import Weight
from ..formats.target.file import TargetFile
from ..runtime.proposers.dflash.rope import frequency_divisors
from .shards import Rows

# By role.
Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Batch:
    """Spans of anchors. The last axes of what is to be guessed are anchor and block position."""

    # For the rows from the first of the context up to the last anchor.
    features: Tensor
    present: Tensor
    anchors: Tensor
    # The tokens after each anchor, whether the text has them, and what the target made of them.
    tokens: Tensor
    known: Tensor
    choices: Tensor
    logprobs: Tensor


class DraftNetwork:
    """The graph and the target's frozen tables. The weights are given with each call."""

    def __init__(
        self,
        spec: DraftSpec,
        target: TargetFile,
        context: int,
        anchors: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.spec, self.device, self.dtype = spec, device, dtype
        self._context, self._anchors = context, anchors
        self.embedding = self._table(Weight.stored(target.embedding))
        is_tied = target.head.name == target.embedding.name
        self.head = self.embedding if is_tied else self._table(Weight.stored(target.head))
        # Positions count from a span's first anchor, since RoPE sees only distances.
        rows = torch.arange(-context, anchors, device=device)
        blocks = rows[context:, None] + torch.arange(spec.block_size, device=device)
        self._row_turns, self._block_turns = self._turns(rows), self._turns(blocks)
        self._visible = {layer: _visible(layer, rows, blocks) for layer in spec.layers}

    def batch(self, rows: Rows) -> Batch:
        """Of what `Spans.read` gives."""
        tensors = {name: torch.from_numpy(values).to(self.device) for name, values in rows.items()}
        seen, guesses = self._context + self._anchors, self.spec.block_size - 1

        def after_each_anchor(name: str) -> Tensor:
            return tensors[name][:, self._context + 1 :].unfold(1, guesses, 1).movedim(-1, 2)

        return Batch(
            features=tensors["features"][:, :seen].view(torch.bfloat16).to(self.dtype),
            present=tensors["present"][:, :seen],
            anchors=tensors["tokens"][:, self._context : seen].long(),
            tokens=after_each_anchor("tokens").long(),
            known=after_each_anchor("present"),
            choices=after_each_anchor("choices").long(),
            logprobs=after_each_anchor("logprobs").float(),
        )

    def hidden(self, weights: Weights, batch: Batch) -> Tensor:
        """What the head reads, by span, anchor and masked position."""
        spec = self.spec
        context = self._norm(F.linear(batch.features, weights["fc"]), weights["feature_norm"])
        tokens = F.pad(batch.anchors[..., None], (0, spec.block_size - 1), value=spec.mask_token_id)
        x = F.embedding(tokens, self.embedding) * spec.embedding_scale
        for index, layer in enumerate(spec.layers):
            prefix = f"layers.{index}."
            own = {role.removeprefix(prefix): w for role, w in weights.items()}
            # Nothing reads what the last layer makes of the anchor.
            first = int(index == len(spec.layers) - 1)
            block = self._norm(x, own["attn_norm"])
            x = x[:, :, first:] + self._attention(layer, own, context, block, first, batch.present)
            block = self._norm(x, own["ffn_norm"])
            gated = F.silu(F.linear(block, own["gate"])) * F.linear(block, own["up"])
            x = x + F.linear(gated, own["down"])
        return self._norm(x, weights["final_norm"])

    def _attention(
        self, layer: Layer, w: Weights, context: Tensor, block: Tensor, first: int, present: Tensor
    ) -> Tensor:
        """For the block positions from `first` on. Each sees the context, and its own block."""

        def heads(role: str, x: Tensor) -> Tensor:
            return F.linear(x, w[role]).unflatten(-1, (-1, self.spec.head_size))

        def together(rows: Tensor, blocks: Tensor) -> Tensor:
            return torch.cat([rows, blocks.flatten(1, 2)], 1).transpose(1, 2)

        q = self._norm(heads("q", block[:, :, first:]), w["q_norm"])
        q = _rotated(q, self._block_turns[:, :, first:])
        k = together(
            _rotated(self._norm(heads("k", context), w["k_norm"]), self._row_turns),
            _rotated(self._norm(heads("k", block), w["k_norm"]), self._block_turns),
        )
        v = together(heads("v", context), heads("v", block))
        exists = F.pad(present, (0, k.shape[2] - present.shape[1]), value=True)
        mask = self._visible[layer][:, first:].flatten(0, 1) & exists[:, None, None, None]
        # torch's fused attention takes twice as long on a CPU.
        q = q * self.spec.head_size**-0.5
        grouped = q.flatten(1, 2).transpose(1, 2).unflatten(1, (k.shape[1], -1))
        scores = grouped @ k[:, :, None].mT + torch.where(mask, 0.0, -torch.inf).to(q.dtype)
        mixed = (scores.softmax(-1) @ v[:, :, None]).flatten(1, 2)
        return F.linear(mixed.transpose(1, 2).reshape(*q.shape[:3], -1), w["o"])

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return _RmsNorm.apply(x, self.spec.rms_eps) * weight

    def _turns(self, positions: Tensor) -> Tensor:
        """RoPE's cosines and sines, for every head."""
        rope = self.spec.rope
        slowing = rope.theta ** (np.arange(0, rope.dims, 2) / rope.dims) * frequency_divisors(rope)
        angles = positions[..., None, None] / torch.tensor(slowing, device=self.device)
        cos, sin = angles.cos(), angles.sin()
        turns = torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])
        return (turns * (rope.yarn.attention_factor if rope.yarn else 1)).to(self.dtype)

    def _table(self, stored: Weight) -> Tensor:
        table = torch.empty(stored.shape, dtype=self.dtype, device=self.device)
        for start, stop in stored.pieces():
            table[start:stop] = torch.tensor(stored.array(start, stop))
        return table


class _RmsNorm(torch.autograd.Function):  # type: ignore[misc]
    """On a CPU, torch's own takes three times as many passes over its values."""

    @staticmethod
    def forward(saved: Any, x: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
        scale = (length.square() / x.shape[-1] + eps).rsqrt().to(x.dtype)
        saved.save_for_backward(y := x * scale, scale)
        return y

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor, None]:
        y, scale = saved.saved_tensors
        along = (gradient * y).sum(-1, keepdim=True)
        return torch.addcmul(gradient, y, along, value=-1 / y.shape[-1]).mul_(scale), None


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    return torch.addcmul(x * turns[0], x.roll(x.shape[-1] // 2, -1), turns[1])


def _visible(layer: Layer, rows: Tensor, blocks: Tensor) -> Tensor:
    """By anchor and block position, the keys in sight: the rows, and then every block's."""
    anchors, queries = blocks[:, :1, None], blocks[..., None]
    owners = anchors.expand_as(queries).flatten()
    visible = torch.cat([rows < anchors, owners == anchors], -1)
    behind = queries - torch.cat([rows, blocks.flatten()])
    if layer.window:
        visible = visible & (behind.abs() < layer.window)
    return (visible & (behind >= 0) if layer.causal else visible).expand(*blocks.shape, -1)
