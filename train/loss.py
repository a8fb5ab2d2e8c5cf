"""What training lowers: a weighted cross-entropy to the target's choices, over part of the head."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from .model import Batch, DraftNetwork

# The whole head would cost more than the draft. The commonest tokens are always scored, then the
# batch's own choices, and a sample that stands for the rest.
_COMMON, _SAMPLED = 1792, 384
# The share of the label that is the target's distribution and not its first choice, and at what
# temperature.
_SOFT, _TEMPERATURE = 0.7, 0.5


class Loss:
    """`counts` says how often each token occurs."""

    def __init__(self, draft: DraftNetwork, counts: NDArray[np.int64]) -> None:
        self._draft = draft
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        self._is_common = torch.tensor(ranks < _COMMON, device=draft.device)

    def gradient(self, hidden: Tensor, batch: Batch) -> Tensor:
        """That of the batch's mean loss. Autograd would take more passes over the logits."""
        scale = self._draft.spec.logit_scale
        labels = _SOFT * (batch.logprobs / _TEMPERATURE).softmax(-1)
        labels[..., 0] += 1 - _SOFT
        tokens, offsets = self._candidates(batch, labels)
        columns = torch.full_like(self._is_common, -1, dtype=torch.int64)
        columns[tokens] = torch.arange(len(tokens), device=tokens.device)
        columns = columns[batch.choices]
        # An unlikely choice may not be among them.
        labels *= columns >= 0
        labels /= labels.sum(-1, keepdim=True) + 1e-9
        columns.clamp_(min=0)

        rows = F.embedding(tokens, self._draft.head)
        errors = F.linear(scale * hidden.detach(), rows, offsets).softmax(-1)
        weights = guess_weights(errors.gather(-1, columns[..., :1])[..., 0].float(), batch)
        starts = torch.arange(0, errors.numel(), len(tokens), device=tokens.device)
        places = (starts[:, None] + columns.flatten(0, 2)).flatten()
        errors.view(-1).index_add_(0, places, labels.flatten().to(errors.dtype), alpha=-1)
        return errors @ rows * (scale * weights / weights.sum())[..., None].to(errors.dtype)

    def _candidates(self, batch: Batch, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens to score, and what to add to each one's logit.

        Their number is fixed, since oneDNN compiles and keeps a kernel for each shape.
        """
        claims = torch.zeros_like(self._is_common, dtype=torch.float32)
        claims.index_add_(0, batch.choices.flatten(), labels.flatten()).clamp_(max=1)
        claims[batch.choices[..., 0]] = 2
        claims[self._is_common] = 3
        listed = _COMMON + 3 * batch.anchors.numel() // 2
        exact = claims.topk(min(listed, len(claims))).indices
        others = len(claims) - len(exact)
        draws = torch.rand_like(claims).index_fill_(0, exact, -1)
        tokens = torch.cat([exact, draws.topk(min(_SAMPLED, others)).indices])
        offsets = torch.zeros_like(tokens, dtype=self._draft.dtype)
        offsets[len(exact) :] = math.log(max(others / _SAMPLED, 1))
        return tokens, offsets


def guess_weights(chances: Tensor, batch: Batch) -> Tensor:
    """D-PACE: a guess counts by the tokens that it and the guesses after it should win."""
    # Once a sampled text has left the target's first choice, no greedy round gets that far.
    followed = (batch.tokens == batch.choices[..., 0]).cumprod(-1)
    reached = F.pad(followed[..., :-1], (1, 0), value=1) * batch.known
    paths = (0.5 + 0.5 * chances).cumprod(-1)
    return paths.flip(-1).cumsum(-1).flip(-1) * reached
