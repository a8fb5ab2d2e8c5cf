"""The tensor names that the dialects share. `{}` stands for a layer's or a capture's index."""

SHARED = {
    "final_norm": "output_norm.weight",
    "embedding": "token_embd.weight",
    "head": "output.weight",
    "d2t": "d2t",
    "rope_factors": "rope_freqs.weight",
    "capture_norm.{}": "dflash_aux_hidden_norm.{}.weight",
    "selector.predecessor": "selector_predecessor.weight",
    "selector.successor": "selector_successor.weight",
    "selector.hidden": "selector_hidden.weight",
    "markov.w1": "markov_w1.weight",
    "markov.w2": "markov_w2.weight",
    "markov.gate": "markov_gate.weight",
    "markov.gate_bias": "markov_gate.bias",
    "markov.joint": "joint_proj.weight",
    "markov.joint_bias": "joint_proj.bias",
    "confidence": "conf_proj.weight",
    "confidence_bias": "conf_proj.bias",
} | {
    f"layers.{{}}.{role}": f"blk.{{}}.{name}"
    for role, name in {
        "attn_norm": "attn_norm.weight",
        "q": "attn_q.weight",
        "k": "attn_k.weight",
        "v": "attn_v.weight",
        "o": "attn_output.weight",
        "q_bias": "attn_q.bias",
        "k_bias": "attn_k.bias",
        "v_bias": "attn_v.bias",
        "o_bias": "attn_output.bias",
        "q_norm": "attn_q_norm.weight",
        "k_norm": "attn_k_norm.weight",
        "sinks": "attn_sinks.weight",
        "head_gate": "attn_gate.weight",
        "ffn_norm": "ffn_norm.weight",
        "gate": "ffn_gate.weight",
        "up": "ffn_up.weight",
        "down": "ffn_down.weight",
        "attn_post_norm": "post_attention_norm.weight",
        "ffn_post_norm": "post_ffw_norm.weight",
        "output_scale": "layer_output_scale.weight",
        "attn_conv_base": "attn_conv_base",
        "attn_conv_proj": "attn_conv_proj.weight",
        "ffn_conv_base": "ffn_conv_base",
        "ffn_conv_proj": "ffn_conv_proj.weight",
    }.items()
}

# A second head that ik's quantiser adds. Where it exists, it is the head.
EXTRA_HEAD = "output_extra.weight"
