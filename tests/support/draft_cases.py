"""One small draft per feature: its checkpoint config, and the `DraftSpec` that it means."""

import math
from dataclasses import dataclass, replace

from dflash_gguf.formats.draft.spec import (
    Convolution,
    DraftSpec,
    Lattice,
    Layer,
    Markov,
    Rope,
    Selector,
    Yarn,
)

from .targets import CONTEXT, HIDDEN, LAYERS, VOCAB
from .tokenizer import MASK

# Narrower than the block, so that the window also cuts inside it.
_WINDOW = 6
_THETA = 1000.0
_RANK = 32
_FULL, _SLIDING = "full_attention", "sliding_attention"
_CAUSAL_WINDOW = Layer(_WINDOW, causal=True)

_PLAIN = DraftSpec(
    hidden_size=HIDDEN,
    ffn_size=96,
    head_count=4,
    kv_head_count=2,
    head_size=32,
    vocab_size=VOCAB,
    context_length=CONTEXT,
    rms_eps=1e-6,
    block_size=8,
    mask_token_id=MASK,
    target_layer_ids=(0, 2),
    layers=(Layer(), Layer()),
    rope=Rope(32, _THETA),
)

_BACKBONE = {
    "model_type": "qwen3",
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCAB,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Case:
    """`authors` says whether the authors' package computes this draft."""

    config: dict
    spec: DraftSpec
    authors: bool


def _case(config, authors=True, **changes):
    return Case(config, replace(_PLAIN, **changes), authors)


def _zlab(architecture="DFlashDraftModel", nested=(), **fields):
    theta = {} if "rope_parameters" in fields else {"rope_theta": _THETA}
    draft = {"block_size": 8, "mask_token_id": MASK, "target_layer_ids": [0, 2], **dict(nested)}
    top = {"architectures": [architecture], "num_target_layers": LAYERS, "dflash_config": draft}
    return _BACKBONE | top | theta | fields


def _speculators(kind, **fields):
    return {
        "architectures": ["DSparkDraftModel" if kind == "dspark" else "DFlashDraftModel"],
        "speculators_model_type": kind,
        "block_size": 8,
        "mask_token_id": MASK,
        "aux_hidden_state_layer_ids": [1, 3],
        "draft_vocab_size": VOCAB,
        "transformer_layer_config": _BACKBONE | _rope("default"),
    } | fields


def _windows(*layer_types):
    return {"layer_types": list(layer_types), "sliding_window": _WINDOW, "use_sliding_window": True}


def _rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": _THETA, **fields}}


def _yarn(**fields):
    config = _zlab(**_rope("yarn", factor=8.0, original_max_position_embeddings=256, **fields))
    yarn = Yarn(256, **{"attention_factor": 0.1 * math.log(8.0) + 1, **fields})
    return _case(config, rope=Rope(32, _THETA, 8.0, yarn))


def _dspark(kind, confidence):
    head = {
        "projector_type": "dspark",
        "markov_rank": _RANK,
        "markov_head_type": kind,
        "enable_confidence_head": confidence != "none",
        "confidence_head_alpha": float(confidence != "none"),
        "confidence_head_with_markov": confidence == "hidden+markov",
    }
    markov = Markov(_RANK, kind, confidence)
    return _case(_zlab("DSparkDraftModel", head), False, markov=markov, sample_from_anchor=True)


def _lilicorr(width, nested=(), **changes):
    sizes = {"hidden_size": width, "num_layers": 2, "num_heads": 2, "candidate_topk": 4}
    sizes |= {"mlp_ratio": 2.0, "factor_dim": 32, "vector_eps": 1e-3, "logit_scale": 24.0}
    head = {f"lilicorr_{key}": value for key, value in sizes.items()} | dict(nested)
    config = _zlab("LiLiCorrDraftModel", head | {"projector_type": "lilicorr"})
    return _case(
        config, False, lattice=Lattice(width, 2 * width, 2, 2, 4, 32, 1e-3, 24.0), **changes
    )


def _flat(architecture, **fields):
    """As DeepSpec and TorchSpec write a config."""
    draft = {"block_size": 8, "mask_token_id": MASK, "target_layer_ids": [0, 2]}
    return _BACKBONE | _rope("default") | draft | {"architectures": [architecture]} | fields


_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_PROPORTIONAL = {"rope_type": "proportional", "rope_theta": _THETA, "partial_rotary_factor": 0.25}
_DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 4}

FEATURES = {
    "plain": _case(_zlab()),
    "sliding_and_full": _case(_zlab(**_windows(_SLIDING, _FULL)), layers=(_CAUSAL_WINDOW, Layer())),
    "all_sliding": _case(_zlab(**_windows(_SLIDING, _SLIDING)), layers=(_CAUSAL_WINDOW,) * 2),
    "bidirectional_sliding": _case(
        _zlab(is_causal=False, **_windows(_SLIDING, _SLIDING)), layers=(Layer(_WINDOW),) * 2
    ),
    "causal_full": _case(_zlab(is_causal=True), layers=(Layer(causal=True),) * 2),
    "biases": _case(_zlab(attention_bias=True), attention_bias=True),
    "sinks": _case(_zlab(nested={"attention_sink_bias": True}), False, sinks=True),
    "partial_rotary": _case(_zlab(partial_rotary_factor=0.5), False, rope=Rope(16, _THETA)),
    "linear_scaling": _case(
        _zlab(rope_scaling={"rope_type": "linear", "factor": 4.0}), rope=Rope(32, _THETA, 4.0)
    ),
    "yarn": _yarn(),
    "yarn_betas": _yarn(beta_fast=8.0, beta_slow=2.0),
    "yarn_untruncated": _yarn(truncate=False),
    "yarn_attention_factor": _yarn(attention_factor=1.5),
    "llama3_rope": _case(
        _zlab(**_rope("llama3", original_max_position_embeddings=64, **_LLAMA3)), rope_factors=True
    ),
    "unrotated_layer": _case(_zlab(no_rope_layers=[1]), False, unrotated_layers=(1,)),
    "value_scale": _case(_zlab(nested={"attention_value_scale": 0.5}), False, value_scale=0.5),
    "embedding_scale": _case(_zlab(nested={"input_embedding_scale": 3.0}), embedding_scale=3.0),
    "softcap": _case(
        _zlab(nested={"output_multiplier": 0.5}, final_logit_softcapping=5.0),
        logit_scale=0.5,
        softcap=5.0,
    ),
    "gelu": _case(_zlab(hidden_act="gelu"), activation="gelu"),
    "gelu_tanh": _case(_zlab(hidden_act="gelu_pytorch_tanh"), activation="gelu_tanh"),
    "own_embedding": _case(_zlab(), False, own_embedding=True),
    "own_head": _case(_zlab(), False, own_head=True),
    "own_embedding_and_head": _case(_zlab(), False, own_embedding=True, own_head=True),
    "reduced_vocabulary": _case(
        _speculators("dflash", draft_vocab_size=160), False, own_head=True, draft_vocab_size=160
    ),
    "sample_from_anchor": _case(
        _speculators("dflash", sample_from_anchor=True),
        False,
        own_head=True,
        sample_from_anchor=True,
    ),
    "dflash2": _case(_zlab("DFlash2DraftModel", _DFLASH2), selector=Selector(3, 16, 32, 4)),
    "dspark": _dspark("vanilla", "none"),
    "dspark_confidence": _dspark("vanilla", "hidden+markov"),
    "dspark_hidden_confidence": _dspark("vanilla", "hidden"),
    "dspark_gated": _dspark("gated", "none"),
    "dspark_gated_confidence": _dspark("gated", "hidden+markov"),
    "dspark_rnn": _dspark("rnn", "none"),
    "dspark_rnn_confidence": _dspark("rnn", "hidden+markov"),
    "dspark_reduced": _case(
        _speculators("dspark", draft_vocab_size=160, markov_rank=_RANK, sample_from_anchor=False),
        False,
        own_head=True,
        draft_vocab_size=160,
        markov=Markov(_RANK, "vanilla", "hidden+markov"),
    ),
    "dspark_rnn_unshifted": _case(
        _speculators(
            "dspark",
            markov_rank=_RANK,
            markov_head_type="rnn",
            enable_confidence_head=False,
            sample_from_anchor=False,
        ),
        False,
        markov=Markov(_RANK, "rnn", "none"),
    ),
    "lilicorr": _lilicorr(32),
    "lilicorr_convolutions": _lilicorr(
        HIDDEN, {"conv_kernel_size": 2, "conv_group_size": 16}, convolution=Convolution(2, 16)
    ),
    "capture_norms": _case(
        _flat("DFlashDraftModel", model_type="dflash", fc_norm=True), False, capture_norms=True
    ),
    "gemma4": _case(
        _flat(
            "Gemma4DSparkModel",
            model_type="gemma4_text",
            num_anchors=512,
            markov_rank=_RANK,
            attention_k_eq_v=True,
            head_dim=16,
            global_head_dim=32,
            num_key_value_heads=4,
            num_global_key_value_heads=2,
            hidden_activation="silu",
            rope_parameters={_FULL: _PROPORTIONAL, _SLIDING: {"rope_theta": 10.0}},
        ),
        False,
        markov=Markov(_RANK, "vanilla", "none"),
        sample_from_anchor=True,
        own_embedding=True,
        own_head=True,
        embedding_scale=math.sqrt(HIDDEN),
        attention_scale=1.0,
        rope_factors=True,
        post_norms=True,
        layer_scales=True,
        value_from_key=True,
    ),
    "laguna": _case(
        _zlab(
            "DFlashLagunaForCausalLM",
            {"causal": True},
            model_type="laguna",
            gating="per-head",
            layer_types=[_SLIDING] * 2,
            sliding_window=_WINDOW,
        ),
        False,
        layers=(_CAUSAL_WINDOW,) * 2,
        laguna=True,
    ),
    "last_layer": _case(
        _zlab(nested={"target_layer_ids": [0, 1, LAYERS - 1]}), target_layer_ids=(0, 1, LAYERS - 1)
    ),
}
