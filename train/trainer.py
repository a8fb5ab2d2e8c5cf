"""A draft's weights and optimiser, and one step of training."""

import math
from dataclasses import replace
from itertools import islice
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError
from ..formats.target.file import TargetFile
from .dataset import Recording, Spans
from .design import context_rows
from .evaluation import tokens_per_round
from .initial import initial_weights, root_mean_square
from .loss import Loss
from .model import DraftNetwork, Weights
from .optimizer import Muon

_SPAN_ANCHORS, _STEP_SPANS = 32, 32
# A step is made of passes of so many block positions. On a CPU their activations stay cached.
_PASS_ROWS = {"cpu": 2048, "cuda": 4096}
# What one step changes of a weight, as a share of its size: for a new draft, and in tuning.
_RATE, _TUNING_RATE = 0.02, 0.012
_SAMPLE_SPANS = 64


class Trainer:
    """It starts from the weights `start`, or else from random ones."""

    def __init__(
        self,
        spec: DraftSpec,
        target: TargetFile,
        recording: Recording,
        start: Weights | None,
        device: torch.device,
    ) -> None:
        context, anchors = context_rows(spec), _SPAN_ANCHORS
        self.draft = DraftNetwork(spec, target, context, anchors, device, _fastest_type(device))
        self._spans, self._held_out = (
            Spans(part, context, anchors, spec.block_size) for part in recording.split()
        )
        self._loss = Loss(self.draft, recording.token_counts(spec.vocab_size))
        features, tokens = self._sample()
        # Training sees each feature at a root mean square of 1. The checkpoint has that in `fc`.
        self._feature_scale = features.square().mean(0).add(1e-12).rsqrt()
        if start is None:
            scaled = features * self._feature_scale
            self._weights, self._sizes = initial_weights(self.draft, scaled, tokens)
        else:
            self._weights = {role: weight.to(device, copy=True) for role, weight in start.items()}
            self._weights["fc"] /= self._feature_scale
            self._sizes = {r: torch.tensor(root_mean_square(w)) for r, w in self._weights.items()}
        self._rate = torch.tensor(_RATE if start is None else _TUNING_RATE)
        self._optimizer = Muon(self._weights, self.draft.dtype)
        self._seen = torch.zeros((), dtype=torch.int64)
        self._order = self._spans.shuffled(0)

    def step(self, rate: float) -> None:
        """At that share of the full learning rate."""
        draft = self.draft
        used = {role: w.detach().requires_grad_() for role, w in self.weights(draft.dtype).items()}
        gradients = {role: torch.zeros_like(weight) for role, weight in self._weights.items()}
        at_once = max(_PASS_ROWS[draft.device.type] // (_SPAN_ANCHORS * draft.spec.block_size), 1)
        passes = -(-_STEP_SPANS // at_once)
        for _ in range(passes):
            spans = list(islice(self._order, at_once))
            batch = draft.batch(self._spans.read(spans))
            hidden = draft.hidden(used, batch)
            parts = torch.autograd.grad(
                hidden, [*used.values()], self._loss.gradient(hidden, batch)
            )
            for role, part in zip(used, parts, strict=True):
                gradients[role] += part
            self._seen += len(spans)
        gradients["fc"] *= self._feature_scale
        length = float(torch.stack([part.norm() for part in gradients.values()]).norm())
        if not math.isfinite(length):
            return
        for part in gradients.values():
            part /= max(length, passes)
        self._optimizer.step(gradients, rate * float(self._rate), self._sizes)

    def weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """As a checkpoint has them."""
        folded = self._weights | {"fc": self._weights["fc"] * self._feature_scale}
        return {role: weight.to(dtype) for role, weight in folded.items()}

    def tokens_per_round(self, weights: Weights) -> float:
        """Of any weights for this draft, on the held-out answers."""
        draft = self.draft
        here = {role: weight.to(draft.device, draft.dtype) for role, weight in weights.items()}
        return tokens_per_round(draft, here, self._held_out)

    def encode_state(self) -> bytes:
        """A safetensors file that `restore` goes on from."""
        return safetensors.torch.save(self._state())

    def restore(self, path: Path) -> None:
        """The file may come from another device."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                for name, tensor in self._state().items():
                    tensor.copy_(file.get_tensor(name))
        except (OSError, SafetensorError, RuntimeError) as error:
            fix = "Delete it, and the same command will go on from the checkpoint."
            raise DFlashError(path, f"it cannot be read ({error})", fix) from None
        self._order = self._spans.shuffled(int(self._seen))

    def _sample(self) -> tuple[Tensor, Tensor]:
        """The features and the tokens of some anchors."""
        spans = replace(self._spans, context=0, block_size=1)
        rows = spans.read([*islice(spans.shuffled(0), _SAMPLE_SPANS)])
        features, tokens = (
            torch.from_numpy(rows[name][rows["present"]]).to(self.draft.device)
            for name in ("features", "tokens")
        )
        return features.view(torch.bfloat16).float(), tokens.long()

    def _state(self) -> dict[str, Tensor]:
        return {
            "seen": self._seen,
            "rate": self._rate,
            "feature_scale": self._feature_scale,
            **{f"weight.{role}": weight for role, weight in self._weights.items()},
            **{f"size.{role}": size for role, size in self._sizes.items()},
            **{f"optimizer.{name}": tensor for name, tensor in self._optimizer.state.items()},
        }


def _fastest_type(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it. Emulated, it is several times slower."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32
