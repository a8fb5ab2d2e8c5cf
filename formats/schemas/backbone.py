"""What every schema shares: a Qwen3-style stack, the captured layers and the mask token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .. import limits
from ..config import Config
from ..errors import DFlashError
from ..spec import Activation, DraftSpec, Layer, Shape
from .rope import read_rope, rope_section

MAX_VOCABULARY = 1 << 21
SLIDING, FULL = "sliding_attention", "full_attention"

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# These lists count layer inputs, so each id is one above the output that it means.
_INPUT_ID_KEYS = ("aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids")


@dataclass(frozen=True)
class Given:
    """What is known from outside the config: the stored tensors, the flags and the target."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    mask_token_id: int | None = None
    target_layers: Sequence[int] | None = None
    vocab_size: int | None = None
    embedding_scale: float = 1.0


def layer_count(config: Config) -> int:
    """The depth of the draft."""
    return config.integer("num_hidden_layers", high=limits.LAYERS)


def sliding_layers(config: Config, first_sliding: int) -> list[bool]:
    """Which layers slide: `layer_types` if given, else those from `first_sliding` up."""
    count = layer_count(config)
    kinds = config.texts("layer_types")
    if not kinds:
        return [index >= first_sliding for index in range(count)]
    if len(kinds) != count:
        raise config.error(f"layer_types lists {len(kinds)} layers, num_hidden_layers {count}")
    if unknown := sorted(set(kinds) - {SLIDING, FULL}):
        raise config.unsupported(f"layer type {unknown[0][:80]!r}", (FULL, SLIDING))
    return [kind == SLIDING for kind in kinds]


def read_backbone(
    config: Config, given: Given, layers: Sequence[Layer], *, block_size: int = 16
) -> DraftSpec:
    """A plain draft of `layers`. The defaults are those of transformers' Qwen3 config."""
    hidden = config.integer("hidden_size", high=limits.WIDTH)
    head_size = config.integer("head_dim", 128, high=limits.HEADS)
    heads = config.integer("num_attention_heads", high=limits.HEADS)
    kv_heads = config.integer("num_key_value_heads", high=heads)
    if heads % kv_heads:
        raise config.error(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
    if config.integer("v_head_dim", head_size) != head_size:
        raise config.unsupported("a v_head_dim that differs from head_dim")
    if config.integer("target_hidden_size", hidden) != hidden:
        raise config.unsupported("a target_hidden_size that differs from hidden_size")
    vocab = config.integer("vocab_size", given.vocab_size, high=MAX_VOCABULARY)
    kinds = [
        kind
        for kind in (FULL, SLIDING)
        if any((layer.window is not None) == (kind == SLIDING) for layer in layers)
    ]
    ropes = [read_rope(config, rope_section(config, kind), head_size) for kind in kinds]
    backbone_theta = config.number("backbone_rotary_base", 0, zero=True)
    return DraftSpec(
        hidden_size=hidden,
        ffn_size=config.integer("intermediate_size", high=limits.WIDTH),
        head_count=heads,
        kv_head_count=kv_heads,
        head_size=head_size,
        vocab_size=vocab,
        context_length=config.integer("max_position_embeddings", 32768),
        rms_eps=config.number("rms_norm_eps", 1e-6),
        block_size=config.integer("block_size", block_size, low=2, high=limits.BLOCK_SIZE),
        mask_token_id=_mask_token(config, given, vocab),
        target_layer_ids=_target_layers(config, given),
        layers=tuple(layers),
        rope=ropes[0],
        sliding_rope=ropes[-1] if ropes[-1] != ropes[0] else None,
        backbone_theta=backbone_theta or None,
        activation=config.choice("hidden_act", _ACTIVATIONS, "silu"),
        attention_bias=config.flag("attention_bias", False),
        sinks=config.flag("attention_sink_bias", "layers.0.sinks" in given.shapes),
        value_scale=config.number("attention_value_scale", 1.0),
        embedding_scale=config.number("input_embedding_scale", given.embedding_scale),
        logit_scale=config.number("output_multiplier", 1.0),
        softcap=config.number("final_logit_softcapping", 0, zero=True) or None,
        own_embedding="embedding" in given.shapes,
        own_head="head" in given.shapes,
        draft_vocab_size=_draft_vocabulary(config, given, vocab),
        sample_from_anchor=config.flag("sample_from_anchor", False),
    )


def _mask_token(config: Config, given: Given, vocab: int) -> int:
    stated = "mask_token_id" in config
    if given.mask_token_id is not None:
        if not 0 <= given.mask_token_id < vocab:
            cause = f"{given.mask_token_id} is outside the vocabulary of {vocab} tokens"
            raise DFlashError("--mask-token-id", cause, "Give the id used in training.")
        return given.mask_token_id
    if not stated:
        raise config.error("it names no mask token", "Give its id with --mask-token-id.")
    return config.integer("mask_token_id", low=0, high=vocab - 1)


def _target_layers(config: Config, given: Given) -> tuple[int, ...]:
    keys = [key for key in ("target_layer_ids", *_INPUT_ID_KEYS) if key in config]
    depth_stated = "num_target_layers" in config
    fix = "Give the 0-based layer outputs with --target-layers."
    if given.target_layers is not None:
        return tuple(given.target_layers)
    shifts = {key: int(key in _INPUT_ID_KEYS) for key in keys}
    lists = {tuple(i - by for i in config.integers(key, low=by)) for key, by in shifts.items()}
    if len(lists) > 1:
        raise config.error(f"{' and '.join(keys)} name different layers", fix)
    if lists:
        return lists.pop()
    if not depth_stated:
        raise config.error("it names no target layers", fix)
    depth, count = config.integer("num_target_layers", low=4), layer_count(config)
    if count == 1:
        return (depth // 2,)
    return tuple(round(1 + i * (depth - 4) / (count - 1)) for i in range(count))


def _draft_vocabulary(config: Config, given: Given, vocab: int) -> int | None:
    table = given.shapes.get("d2t")
    rows = config.integer("draft_vocab_size", min(table[0], vocab) if table else vocab, high=vocab)
    return rows if rows < vocab or table else None
