"""`DraftSpec`: the one description of a draft, free of any file's keys and tensor names.

A layer id is always a 0-based layer output, and -1 is the embedding's. Tensors go by role; shapes
are in PyTorch order.
"""

from dataclasses import dataclass
from typing import Literal

Variant = Literal["dflash", "dflash2", "dspark", "lilicorr"]
Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Yarn:
    """YaRN's frequency ramp. `attention_factor` is the whole factor on sine and cosine."""

    original_context: int
    attention_factor: float
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class Rope:
    """Half-split rotation of a head's first `dims` values.

    `factor` divides every frequency, or only the slow ones under `yarn`.
    """

    dims: int
    theta: float
    factor: float = 1.0
    yarn: Yarn | None = None


@dataclass(frozen=True)
class Layer:
    """What a layer's queries see: keys closer than `window`, and no later ones if `causal`."""

    window: int | None = None
    causal: bool = False


@dataclass(frozen=True)
class Convolution:
    """Convolutions along the block, before and after each sublayer."""

    kernel_size: int
    group_size: int


@dataclass(frozen=True)
class Selector:
    """DFlash2's block convolutions and candidate selector."""

    kernel_size: int
    group_size: int
    rank: int
    top_k: int


@dataclass(frozen=True)
class Markov:
    """DSpark's previous-token head, and what its confidence head reads if it has one."""

    rank: int
    kind: Literal["vanilla", "gated", "rnn"]
    confidence: Literal["none", "hidden", "hidden+markov"]


@dataclass(frozen=True)
class Lattice:
    """LiLiCorr's scorer: a small transformer over the `top_k` candidates of every slot."""

    hidden_size: int
    ffn_size: int
    layer_count: int
    head_count: int
    top_k: int
    factor_size: int
    vector_eps: float
    logit_scale: float


@dataclass(frozen=True)
class DraftSpec:
    """Everything but the weights that decides what a draft computes."""

    hidden_size: int
    ffn_size: int
    head_count: int
    kv_head_count: int
    head_size: int
    # The target's vocabulary; 0 where a file carries neither a tokenizer nor a size.
    vocab_size: int
    context_length: int
    rms_eps: float
    block_size: int
    mask_token_id: int
    target_layer_ids: tuple[int, ...]
    layers: tuple[Layer, ...]
    rope: Rope
    # Set only where sliding layers rotate differently from full ones.
    sliding_rope: Rope | None = None
    # For engines that feed an M-RoPE target's positions to the draft; text rotates as usual.
    rope_sections: tuple[int, ...] = ()
    # MiMo's second base. Only ik applies it, so it is carried and not computed with.
    backbone_theta: float | None = None
    activation: Activation = "silu"
    attention_bias: bool = False
    sinks: bool = False
    # None means 1 / sqrt(head_size).
    attention_scale: float | None = None
    # Multiplies V.
    value_scale: float = 1.0
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    softcap: float | None = None
    own_embedding: bool = False
    own_head: bool = False
    # Rows of a reduced head. The `d2t` tensor then holds each row's absolute target id.
    draft_vocab_size: int | None = None
    # Slot j predicts position p + j + 1 and slot 0 is a guess too, instead of p + j from slot 1.
    sample_from_anchor: bool = False
    # A norm per captured layer, context rows through each layer's norm, and gated heads.
    laguna: bool = False
    selector: Selector | None = None
    markov: Markov | None = None
    lattice: Lattice | None = None
    # Set only without a selector, which has convolutions of its own.
    convolution: Convolution | None = None
    # The `rope_factors` tensor holds a further divisor for each frequency, as Llama 3's RoPE needs.
    rope_factors: bool = False
    unrotated_layers: tuple[int, ...] = ()
    # A norm per captured layer, without the rest of Laguna's.
    capture_norms: bool = False
    # Gemma 4's layers: a norm on each sublayer's output, a factor on the layer's, and V as the
    # normalised K projection.
    post_norms: bool = False
    layer_scales: bool = False
    value_from_key: bool = False
    # The target's last layer, if it is captured, is read after the final norm.
    after_final_norm: bool = False

    @property
    def variant(self) -> Variant:
        """The member of the DFlash family."""
        if self.markov:
            return "dspark"
        if self.selector:
            return "dflash2"
        return "lilicorr" if self.lattice else "dflash"

    @property
    def conv(self) -> Convolution | None:
        """The block convolutions, whichever head they came with."""
        if self.selector:
            return Convolution(self.selector.kernel_size, self.selector.group_size)
        return self.convolution

    @property
    def feature_size(self) -> int:
        """Width of one row of captured target states."""
        return len(self.target_layer_ids) * self.hidden_size

    def taps(self, target_depth: int) -> tuple[int, ...]:
        """What to capture of the target, where `target_depth` stands for its final norm."""
        normed = target_depth - 1 if self.after_final_norm else None
        return tuple(target_depth if i == normed else i for i in self.target_layer_ids)

    def rope_of(self, layer: Layer) -> Rope:
        """The rotation that `layer` applies."""
        return self.sliding_rope if layer.window and self.sliding_rope else self.rope
