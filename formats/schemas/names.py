"""Tensor names in transformers checkpoints, as roles."""

import re

FUSED_QKV = "qkv"

_TOP = {
    "fc.weight": "fc",
    "encoder.fc.weight": "fc",
    "hidden_norm.weight": "feature_norm",
    "encoder.output_norm_enc.weight": "feature_norm",
    "norm.weight": "final_norm",
    "embed_tokens.weight": "embedding",
    "lm_head.weight": "head",
    "d2t": "d2t",
    "candidate_selector.predecessor_codebook": "selector.predecessor",
    "candidate_selector.predecessor_codebook.weight": "selector.predecessor",
    "candidate_selector.successor_codebook": "selector.successor",
    "candidate_selector.successor_codebook.weight": "selector.successor",
    "candidate_selector.hidden_projection.weight": "selector.hidden",
    "markov_head.markov_w1.weight": "markov.w1",
    "markov_head.markov_w2.weight": "markov.w2",
    "markov_head.gate_proj.weight": "markov.gate",
    "markov_head.gate_proj.bias": "markov.gate_bias",
    "markov_head.joint_proj.weight": "markov.joint",
    "markov_head.joint_proj.bias": "markov.joint_bias",
    "confidence_head.proj.weight": "confidence",
    "confidence_head.proj.bias": "confidence_bias",
}
_PER_LAYER = {
    "input_layernorm.weight": "attn_norm",
    "post_attention_layernorm.weight": "ffn_norm",
    **{f"self_attn.{x}_proj.weight": x for x in ("q", "k", "v", "o", FUSED_QKV)},
    **{f"self_attn.{x}_proj.bias": f"{x}_bias" for x in ("q", "k", "v", "o", FUSED_QKV)},
    **{f"self_attn.{x}_norm.weight": f"{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj.weight": x for x in ("gate", "up", "down")},
    "self_attn.attention_sink_bias": "sinks",
    "self_attn.g_proj.weight": "head_gate",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj",
}
_LAYER = re.compile(r"layers\.([0-9]{1,6})\.(.+)")
_CAPTURE_NORM = re.compile(r"aux_hidden_norms\.([0-9]{1,6})\.weight")


def _bare(name: str) -> str:
    return name.removeprefix("model.").removeprefix("logit_head.")


def is_derived(name: str) -> bool:
    """Whether the tensor only restates others: the inverse of `d2t`, or RoPE's frequencies."""
    return _bare(name) == "t2d" or name.endswith("rotary_emb.inv_freq")


def role_of(name: str) -> str | None:
    """The role of a stored tensor, or None for an unknown one."""
    name = _bare(name)
    if (layer := _LAYER.fullmatch(name)) and layer[2] in _PER_LAYER:
        return f"layers.{int(layer[1])}.{_PER_LAYER[layer[2]]}"
    if capture := _CAPTURE_NORM.fullmatch(name):
        return f"capture_norm.{int(capture[1])}"
    return _TOP.get(name)


def name_of(role: str) -> str:
    """The usual name of the tensor for `role`, for messages."""
    if role.startswith("capture_norm."):
        return f"aux_hidden_norms.{role.partition('.')[2]}.weight"
    layer = _LAYER.fullmatch(role)
    prefix, table, role = (
        (f"layers.{layer[1]}.", _PER_LAYER, layer[2]) if layer else ("", _TOP, role)
    )
    return prefix + next(name for name, known in table.items() if known == role)
