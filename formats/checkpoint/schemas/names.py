"""Tensor names in transformers checkpoints, as roles."""

import re

# Roles that only a checkpoint has. Reading it makes others of them.
FUSED_QKV = "qkv"
RELATIVE_SLOT_BIAS, SAME_SLOT_BIAS = "lattice.relative_slot", "lattice.same_slot"


def _linears(modules: dict[str, str]) -> dict[str, str]:
    weights = {f"{name}.weight": role for name, role in modules.items()}
    return weights | {f"{name}.bias": f"{role}_bias" for name, role in modules.items()}


_TOP = {
    "fc.weight": "fc",
    "encoder.fc.weight": "fc",
    "context_proj.weight": "fc",
    "hidden_norm.weight": "feature_norm",
    "encoder.output_norm_enc.weight": "feature_norm",
    "context_norm.weight": "feature_norm",
    "norm.weight": "final_norm",
    "final_norm.weight": "final_norm",
    "embed_tokens.weight": "embedding",
    "lm_head.weight": "head",
    "d2t": "d2t",
    "candidate_selector.predecessor_codebook": "selector.predecessor",
    "candidate_selector.predecessor_codebook.weight": "selector.predecessor",
    "candidate_selector.successor_codebook": "selector.successor",
    "candidate_selector.successor_codebook.weight": "selector.successor",
    "candidate_selector.hidden_projection.weight": "selector.hidden",
    **_linears(
        {
            "markov_head.markov_w1": "markov.w1",
            "markov_head.markov_w2": "markov.w2",
            "markov_head.gate_proj": "markov.gate",
            "markov_head.joint_proj": "markov.joint",
            "confidence_head.proj": "confidence",
            # Model-Optimizer keeps the same modules at top level.
            "markov_w1": "markov.w1",
            "markov_w2": "markov.w2",
            "gate_proj": "markov.gate",
            "joint_proj": "markov.joint",
            "confidence_proj": "confidence",
            "lilicorr.token_proj": "lattice.token",
            "lilicorr.pass_hidden_proj": "lattice.hidden",
            "lilicorr.context_proj": "lattice.context",
            "lilicorr.feature_norm": "lattice.stats_norm",
            "lilicorr.feature_mlp.up_proj": "lattice.stats_up",
            "lilicorr.feature_mlp.down_proj": "lattice.stats_down",
            "lilicorr.feature_mlp.0": "lattice.stats_norm",
            "lilicorr.feature_mlp.1": "lattice.stats_up",
            "lilicorr.feature_mlp.3": "lattice.stats_down",
            "lilicorr.output_norm": "lattice.final_norm",
            "lilicorr.anchor_norm": "lattice.anchor_norm",
            "lilicorr.factor_input_proj": "lattice.factor",
            "lilicorr.in_head": "lattice.incoming",
            "lilicorr.out_head": "lattice.outgoing",
            "lilicorr.anchor_out_head": "lattice.anchor",
        }
    ),
    "lilicorr.slot_embedding": "lattice.slots",
    "lilicorr.rank_embedding": "lattice.ranks",
    "lilicorr.relative_slot_bias": RELATIVE_SLOT_BIAS,
    "lilicorr.same_slot_bias": SAME_SLOT_BIAS,
}
_PER_LAYER = {
    "input_layernorm.weight": "attn_norm",
    "post_attention_layernorm.weight": "ffn_norm",
    **{f"self_attn.{x}_proj.weight": x for x in ("q", "k", "v", "o", FUSED_QKV)},
    **{f"self_attn.{x}_proj.bias": f"{x}_bias" for x in ("q", "k", "v", "o", FUSED_QKV)},
    **{f"self_attn.{x}_norm.weight": f"{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj.weight": x for x in ("gate", "up", "down")},
    "self_attn.attention_sink_bias": "sinks",
    "self_attn.sink": "sinks",
    "self_attn.g_proj.weight": "head_gate",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj",
}
# Gemma gives the usual name of the FFN's norm to another one.
_PER_GEMMA_LAYER = _PER_LAYER | {
    "post_attention_layernorm.weight": "attn_post_norm",
    "pre_feedforward_layernorm.weight": "ffn_norm",
    "post_feedforward_layernorm.weight": "ffn_post_norm",
    "layer_scalar": "output_scale",
}
_PER_LATTICE_LAYER = {
    "attn.in_proj_weight": "qkv",
    "attn.in_proj_bias": "qkv_bias",
    **_linears({"attn_norm": "attn_norm", "mlp_norm": "ffn_norm", "attn.out_proj": "o"}),
    **_linears({"mlp.up_proj": "up", "mlp.down_proj": "down", "mlp.0": "up", "mlp.2": "down"}),
}
_CAPTURE_NORMS = ("aux_hidden_norms.{}.weight", "fc_norm.{}.weight")
_PREFIX = re.compile(r"(_orig_mod\.|draft_model\.|model\.|logit_head\.)*")
_INDEXED = re.compile(r"([a-z_.]+\.)([0-9]{1,6})(\..+)?")


def _table(gemma: bool) -> dict[str, str]:
    """Name to role, with `{}` for an index."""
    per_layer = _PER_GEMMA_LAYER if gemma else _PER_LAYER
    return {
        **_TOP,
        **dict.fromkeys(_CAPTURE_NORMS, "capture_norm.{}"),
        **{"layers.{}." + name: "layers.{}." + role for name, role in per_layer.items()},
        **{"lilicorr.layers.{}." + n: "lattice.{}." + r for n, r in _PER_LATTICE_LAYER.items()},
    }


_TABLES = {gemma: _table(gemma) for gemma in (False, True)}


def is_unused(name: str) -> bool:
    """Whether the tensor only restates others, or served only to train against the target."""
    bare = _PREFIX.sub("", name, count=1)
    return bare == "t2d" or bare.startswith("verifier_") or name.endswith("rotary_emb.inv_freq")


def role_of(name: str, *, gemma: bool = False) -> str | None:
    """The role of a stored tensor, or None for an unknown one."""
    name = _PREFIX.sub("", name, count=1)
    return _TOP.get(name) or _look_up(name, _TABLES[gemma])


def name_of(role: str) -> str:
    """The usual name of the tensor for `role`, for messages."""
    pairs = [pair for table in _TABLES.values() for pair in table.items()]
    names = {known: name for name, known in reversed(pairs)}
    return names.get(role) or _look_up(role, names) or role


def _look_up(key: str, table: dict[str, str]) -> str | None:
    if match := _INDEXED.fullmatch(key):
        found = table.get(f"{match[1]}{{}}{match[3] or ''}")
        return found and found.format(int(match[2]))
    return None
