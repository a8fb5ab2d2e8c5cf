"""Settings that the user gives in place of a source's: `convert`'s flags, and the probe's fixes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

import numpy as np

from .. import limits
from ..draft.spec import DraftSpec, Layer
from ..errors import DFlashError
from ..gguf.weights import Weight
from .config import LARGEST, SMALLEST

# How a source's Q and K may depart from the half-split order that every engine rotates.
RopeLayout = Literal["interleaved", "llama-permuted", "split-twice"]
CausalLayers = Literal["all", "sliding", "none"]
ROPE_LAYOUTS: tuple[str, ...] = get_args(RopeLayout)
CAUSAL_LAYERS: tuple[str, ...] = get_args(CausalLayers)

_RANGES = {
    "mask_token_id": (int, 0, limits.POSITIONS),
    "block_size": (int, 2, limits.BLOCK_SIZE),
    "rope_dims": (int, 2, limits.HEADS),
    "rope_theta": (float, 2, LARGEST),
    "embedding_scale": (float, SMALLEST, LARGEST),
}
_CHOICES = {
    "rope_layout": ROPE_LAYOUTS,
    "causal": CAUSAL_LAYERS,
    "sample_from_anchor": (True, False),
    "after_final_norm": (True, False),
}


def flag_of(name: str) -> str:
    """The flag that sets the field `name`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Overrides:
    """None leaves a setting as the source has it."""

    mask_token_id: int | None = None
    target_layers: Sequence[int] | None = None
    after_final_norm: bool | None = None
    block_size: int | None = None
    sample_from_anchor: bool | None = None
    causal: str | None = None
    rope_theta: float | None = None
    rope_dims: int | None = None
    rope_layout: str | None = None
    embedding_scale: float | None = None

    def __or__(self, later: "Overrides") -> "Overrides":
        return replace(self, **later.given())

    def given(self) -> dict[str, Any]:
        """The fields that are set."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def checked(self) -> "Overrides":
        """These settings as plain Python values. One that fits no draft is refused."""
        plain = {name: np.asarray(value).tolist() for name, value in self.given().items()}
        for name, value in plain.items():
            if name in _RANGES:
                kind, low, high = _RANGES[name]
                sound = type(value) in (int, kind) and low <= value <= high
                fix = f"Give a {'whole ' * (kind is int)}number from {low:.10g} to {high:.10g}."
            elif name in _CHOICES:
                sound = value in _CHOICES[name]
                fix = f"Choose from {', '.join(map(str, _CHOICES[name]))}."
            else:
                layers = range(-1, limits.LAYERS)
                sound = isinstance(value, list) and bool(value) and all(i in layers for i in value)
                fix = "List 0-based layer outputs, as in 1,9,17."
            if not sound:
                raise DFlashError(flag_of(name), f"it is {value!r:.80}", fix)
        return Overrides(**plain)

    def arguments(self) -> list[str]:
        """These settings on a command line."""
        words = []
        for name, value in self.given().items():
            if isinstance(value, bool):
                words.append(flag_of(name if value else f"no_{name}"))
            elif isinstance(value, tuple | list):
                words += [flag_of(name), ",".join(map(str, value))]
            else:
                words += [flag_of(name), f"{value:.10g}" if type(value) is float else str(value)]
        return words

    def apply(self, spec: DraftSpec) -> DraftSpec:
        """`spec` with these settings. The layout is the weights' affair: see `reorder_heads`."""
        self._check_fit(spec)
        if self.mask_token_id is not None:
            spec = replace(spec, mask_token_id=self.mask_token_id)
        if self.target_layers is not None:
            spec = replace(spec, target_layer_ids=tuple(map(int, self.target_layers)))
        if self.after_final_norm is not None:
            spec = replace(spec, after_final_norm=bool(self.after_final_norm))
        if self.block_size is not None:
            spec = replace(spec, block_size=self.block_size)
        if self.sample_from_anchor is not None:
            spec = replace(spec, sample_from_anchor=bool(self.sample_from_anchor))
        if self.causal is not None:
            spec = replace(spec, layers=tuple(map(self._with_causality, spec.layers)))
        if self.rope_theta is not None:
            spec = replace(spec, rope=replace(spec.rope, theta=float(self.rope_theta)))
        if self.rope_dims is not None:
            spec = _with_rope_dims(spec, self.rope_dims)
        if self.embedding_scale is not None:
            spec = replace(spec, embedding_scale=float(self.embedding_scale))
        return spec

    def _with_causality(self, layer: Layer) -> Layer:
        slides = layer.window is not None
        return replace(layer, causal=slides if self.causal == "sliding" else self.causal == "all")

    def _check_fit(self, spec: DraftSpec) -> None:
        fix = "Give the value that the draft was trained with."
        if 0 < spec.vocab_size <= (self.mask_token_id or 0):
            cause = f"{self.mask_token_id} is outside the vocabulary of {spec.vocab_size} tokens"
            raise DFlashError("--mask-token-id", cause, fix)
        count = len(spec.target_layer_ids)
        if self.target_layers and len(self.target_layers) != count:
            cause = f"the draft takes {count} layers, not {len(self.target_layers)}"
            raise DFlashError("--target-layers", cause, fix)
        if self.rope_dims and (self.rope_dims % 2 or self.rope_dims > spec.head_size):
            cause = f"RoPE cannot turn {self.rope_dims} of a head's {spec.head_size} values"
            raise DFlashError("--rope-dims", cause, fix)
        if spec.lattice and self.block_size not in (None, spec.block_size):
            cause = f"LiLiCorr's scorer is built for blocks of {spec.block_size}"
            raise DFlashError("--block-size", cause, "Leave the flag out.")
        if spec.lattice and self.sample_from_anchor:
            cause = "LiLiCorr's scorer has no block position for the anchor"
            raise DFlashError("--sample-from-anchor", cause, "Leave the flag out.")


def _with_rope_dims(spec: DraftSpec, dims: int) -> DraftSpec:
    return replace(
        spec,
        rope=replace(spec.rope, dims=dims),
        sliding_rope=spec.sliding_rope and replace(spec.sliding_rope, dims=dims),
        rope_sections=(dims // 2, 0, 0, 0) if spec.rope_sections else (),
    )


def reorder_heads(weights: Mapping[str, Weight], spec: DraftSpec, layout: str) -> dict[str, Weight]:
    """Those of `weights` that move when Q and K are brought from `layout` to half-split order."""
    parts = ["q", "k", "q_bias", "k_bias"]
    if layout != "llama-permuted":  # Llama's converter knows of no norms to permute.
        parts += ["q_norm", "k_norm"]
    head, moved = np.arange(spec.head_size), {}
    for index, layer in enumerate(spec.layers):
        dims = spec.rope_of(layer).dims
        order = np.concatenate([head[:dims:2], head[1:dims:2], head[dims:]])
        if layout == "split-twice":
            order = np.argsort(order)
        for role in {f"layers.{index}.{part}" for part in parts} & weights.keys():
            moved[role] = weights[role].by_head(order)
    return moved
