"""What every draft shares: a Qwen3-style stack, the captured layers and the mask token."""

from ... import limits
from ...draft.spec import Activation, DraftSpec, Layer
from ...errors import warn
from ..config import Config
from .base import Given
from .rope import PARTIAL, has_frequency_factors, read_rope, rope_section

MAX_VOCABULARY = 1 << 21
SLIDING, FULL = "sliding_attention", "full_attention"

# The names of one setting. Within an object, the first counts.
MASK_KEYS = ("mask_token_id", "dspark_noise_token_id")
BLOCK_KEYS = ("block_size", "dspark_block_size")
CAUSAL_KEYS = ("causal_head", "is_causal", "causal", "dflash_query_causal")
_OUTPUT_ID_KEYS = ("target_layer_ids", "dspark_target_layer_ids")
# These lists count layer inputs, so each id is one above the output that it means.
_INPUT_ID_KEYS = ("aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids", "layer_ids")
LAYER_KEYS = _OUTPUT_ID_KEYS + _INPUT_ID_KEYS
_SINK_KEYS = ("attention_sink_bias", "add_swa_attention_sink_bias", "swa_attention_sink_enabled")

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def layer_count(config: Config) -> int:
    """The depth of the draft."""
    return config.integer("num_hidden_layers", high=limits.LAYERS)


def quotient_head_size(config: Config) -> int:
    """The default head size of Llama's config class."""
    return config.integer("hidden_size") // config.integer("num_attention_heads")


def read_layers(config: Config) -> list[Layer]:
    """Each layer's window and causality. Unless the config says, only sliding layers are causal."""
    first_sliding = config.integer("max_window_layers", 28, low=0)
    window_on = config.flag("use_sliding_window", False) and not config.is_null("sliding_window")
    window = config.integer("sliding_window", 4096) if window_on else None
    sliding = _sliding_layers(config, first_sliding if window else limits.LAYERS)
    causal = [config.flag(config.spelling(*CAUSAL_KEYS), slides) for slides in sliding]
    if config.flag("use_swa", False):
        window = config.integer(config.spelling("swa_window_size", "sliding_window"))
        # Layers that are not listed as sliding then get the window, and stay bidirectional.
        if SLIDING not in config.texts("layer_types"):
            sliding = [True] * len(sliding)
    if any(sliding) and not window:
        warn(
            f"{config.path}: sliding layers get no window, as in the authors' code, unless "
            "use_sliding_window is true and sliding_window is set"
        )
    windows = [window if slides else None for slides in sliding]
    return list(map(Layer, windows, causal))


def _sliding_layers(config: Config, first_sliding: int) -> list[bool]:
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


def layer_kinds(layers: tuple[Layer, ...]) -> list[str]:
    """The types among `layers`, the full one first."""
    return sorted({FULL if layer.window is None else SLIDING for layer in layers})


def read_backbone(config: Config, given: Given) -> DraftSpec:
    """A plain draft. The defaults are those of transformers' Qwen3 config."""
    hidden = config.integer("hidden_size", high=limits.WIDTH)
    head_size = config.integer("head_dim", 128, high=limits.HEADS)
    heads = config.integer("num_attention_heads", high=limits.HEADS)
    kv_heads = config.integer("num_key_value_heads", high=heads)
    if heads % kv_heads:
        raise config.error(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
    if config.integer("target_hidden_size", hidden) != hidden:
        raise config.unsupported("a target_hidden_size that differs from hidden_size")
    target_vocab = given.target.vocab_size if given.target else None
    vocab = config.integer("vocab_size", target_vocab, high=MAX_VOCABULARY)
    layers = tuple(read_layers(config))
    unrotated = _unrotated_layers(config)
    if len(unrotated) == len(layers):
        config = config.without(PARTIAL)
    sections = [rope_section(config, kind) for kind in layer_kinds(layers)]
    ropes = [read_rope(config, section, head_size) for section in sections]
    backbone_theta = config.number("backbone_rotary_base", 0, zero=True) or None
    if backbone_theta not in (None, ropes[0].theta):
        config.doubts["rope_theta"] = (
            f"engines differ on backbone_rotary_base, and rope_theta, {ropes[0].theta:g}, is used"
        )
    return DraftSpec(
        hidden_size=hidden,
        ffn_size=config.integer("intermediate_size", high=limits.WIDTH),
        head_count=heads,
        kv_head_count=kv_heads,
        head_size=head_size,
        vocab_size=vocab,
        context_length=config.integer("max_position_embeddings", 32768),
        rms_eps=config.number("rms_norm_eps", 1e-6),
        block_size=config.integer(config.spelling(*BLOCK_KEYS), 16, low=2, high=limits.BLOCK_SIZE),
        mask_token_id=_mask_token(config),
        target_layer_ids=_target_layers(config, given),
        layers=layers,
        rope=ropes[0],
        sliding_rope=ropes[-1] if ropes[-1] != ropes[0] else None,
        rope_factors=any(map(has_frequency_factors, sections)),
        unrotated_layers=unrotated,
        backbone_theta=backbone_theta,
        activation=config.choice("hidden_act", _ACTIVATIONS, "silu"),
        attention_bias=config.flag("attention_bias", False),
        sinks=config.flag(config.spelling(*_SINK_KEYS), "layers.0.sinks" in given.shapes),
        capture_norms=config.flag("fc_norm", "capture_norm.0" in given.shapes),
        value_scale=config.number("attention_value_scale", 1.0),
        embedding_scale=_embedding_scale(config, given),
        logit_scale=config.number(config.spelling("output_multiplier", "logit_scale"), 1.0),
        softcap=config.number("final_logit_softcapping", 0, zero=True) or None,
        own_embedding="embedding" in given.shapes,
        own_head="head" in given.shapes,
        draft_vocab_size=_draft_vocabulary(config, given, vocab),
    )


def _mask_token(config: Config) -> int:
    if (key := config.spelling(*MASK_KEYS)) not in config:
        raise config.error("it names no mask token", "Give its id with --mask-token-id.")
    return config.integer(key, low=0)


def _target_layers(config: Config, given: Given) -> tuple[int, ...]:
    shifts = {key: int(key in _INPUT_ID_KEYS) for key in LAYER_KEYS if key in config}
    fix = "Give the 0-based layer outputs with --target-layers."
    lists = {tuple(i - by for i in config.integers(key, low=by - 1)) for key, by in shifts.items()}
    if len(lists) > 1:
        raise config.error(f"{' and '.join(shifts)} name different layers", fix)
    if lists:
        return lists.pop()
    if "num_target_layers" not in config:
        raise config.error("it names no target layers", fix)
    depth = config.integer("num_target_layers", low=4)
    features = given.shapes.get("fc") or (0,)
    count = min(features[-1] // config.integer("hidden_size"), limits.LAYERS) or layer_count(config)
    spread = [depth // 2]
    if count > 1:
        spread = [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)]
    listed = ",".join(map(str, spread))
    config.doubts["target_layers"] = f"it lists no layers, so the even spread {listed} is used"
    return tuple(spread)


def _unrotated_layers(config: Config) -> tuple[int, ...]:
    count = layer_count(config)
    switches = (
        not config.flag("use_rope", True),
        config.raw("position_embedding_type") == "none",
        config.raw(PARTIAL) == 0,
    )
    if any(switches):
        return tuple(range(count))
    listed = config.integers("no_rope_layers") if config.raw("no_rope_layers") else ()
    if len(set(listed)) < len(listed) or max(listed, default=0) >= count:
        raise config.error(f"no_rope_layers must list distinct layers below {count}")
    return tuple(sorted(listed))


def _embedding_scale(config: Config, given: Given) -> float:
    inherited = given.target.embedding_scale if given.target else 1.0
    if inherited != 1 and "input_embedding_scale" not in config:
        doubt = f"it gives no embedding scale, so the target's, {inherited:.4g}, is used"
        config.doubts["embedding_scale"] = doubt
    return config.number("input_embedding_scale", inherited)


def _draft_vocabulary(config: Config, given: Given, vocab: int) -> int | None:
    table = given.shapes.get("d2t")
    rows = config.integer("draft_vocab_size", min(table[0], vocab) if table else vocab, high=vocab)
    return rows if rows < vocab or table else None
