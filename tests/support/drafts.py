"""Draft checkpoints with seeded weights, sized for the generated targets.

A `case` is a name in `FEATURES` or a `Case`. The tensor names are spelt out here, apart from the
readers' tables, so that a wrong name in a reader fails a test.
"""

import json
import math
import re
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from dflash_gguf.formats.draft.inventory import tensor_shapes

from .draft_cases import FEATURES, Case

__all__ = ["FEATURES", "Case", "checkpoint_tensors", "draft_weights", "write_checkpoint"]

_NAMES = {
    "fc": "fc.weight",
    "feature_norm": "hidden_norm.weight",
    "final_norm": "norm.weight",
    "embedding": "embed_tokens.weight",
    "head": "lm_head.weight",
    "d2t": "d2t",
    "selector.predecessor": "candidate_selector.predecessor_codebook",
    "selector.successor": "candidate_selector.successor_codebook",
    "selector.hidden": "candidate_selector.hidden_projection.weight",
    "markov.w1": "markov_head.markov_w1.weight",
    "markov.w2": "markov_head.markov_w2.weight",
    "markov.gate": "markov_head.gate_proj.weight",
    "markov.gate_bias": "markov_head.gate_proj.bias",
    "markov.joint": "markov_head.joint_proj.weight",
    "markov.joint_bias": "markov_head.joint_proj.bias",
    "confidence": "confidence_head.proj.weight",
    "confidence_bias": "confidence_head.proj.bias",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm.weight",
    "ffn_norm": "post_attention_layernorm.weight",
    **{role: f"self_attn.{role}_proj.weight" for role in "qkvo"},
    **{f"{role}_bias": f"self_attn.{role}_proj.bias" for role in "qkvo"},
    **{f"{role}_norm": f"self_attn.{role}_norm.weight" for role in "qk"},
    **{role: f"mlp.{role}_proj.weight" for role in ("gate", "up", "down")},
    "sinks": "self_attn.attention_sink_bias",
    "head_gate": "self_attn.g_proj.weight",
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection.weight",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection.weight",
}
_GEMMA_NAMES = {
    "attn_post_norm": "post_attention_layernorm.weight",
    "ffn_norm": "pre_feedforward_layernorm.weight",
    "ffn_post_norm": "post_feedforward_layernorm.weight",
    "output_scale": "layer_scalar",
}
_SCORER_MODULES = {
    "token": "token_proj",
    "hidden": "pass_hidden_proj",
    "context": "context_proj",
    "stats_norm": "feature_mlp.0",
    "stats_up": "feature_mlp.1",
    "stats_down": "feature_mlp.3",
    "final_norm": "output_norm",
    "anchor_norm": "anchor_norm",
    "factor": "factor_input_proj",
    "incoming": "in_head",
    "outgoing": "out_head",
    "anchor": "anchor_out_head",
    "attn_norm": "attn_norm",
    "ffn_norm": "mlp_norm",
    "qkv": "attn.in_proj",
    "o": "attn.out_proj",
    "up": "mlp.0",
    "down": "mlp.2",
}
# Loud enough that each head changes which token wins.
_GAINS = {
    "embedding": 4.0,
    "head": 4.0,
    "markov.w1": 6.0,
    "markov.w2": 4.0,
    "selector.predecessor": 4.0,
    "selector.successor": 4.0,
    "lattice.slots": 4.0,
    "lattice.ranks": 4.0,
    "lattice.factor": 2.0,
}


def draft_weights(spec, seed=0):
    """Weights by role. A role's values depend only on its shape and the seed."""
    return {role: _weight(role, shape, spec, seed) for role, shape in tensor_shapes(spec).items()}


def checkpoint_tensors(spec, weights):
    """`weights` under the names, and in the form, that a checkpoint stores."""
    tensors = _scorer_tensors(spec, weights) | {
        _name(role, spec): values
        for role, values in weights.items()
        if role != "rope_factors" and not role.startswith("lattice.")
    }
    if spec.draft_vocab_size:
        ids = weights["d2t"]
        tensors["d2t"] = ids - np.arange(len(ids))
        tensors["t2d"] = np.isin(np.arange(spec.vocab_size), ids)
    if spec.laguna:
        for i in range(len(spec.layers)):
            parts = [tensors.pop(_name(f"layers.{i}.{role}", spec)) for role in "qkv"]
            tensors[f"layers.{i}.self_attn.qkv_proj.weight"] = np.concatenate(parts)
    return tensors


def write_checkpoint(folder, case="plain", seed=0, *, weights=None):
    """Write `case` with `weights`, by default its seeded ones, and return the folder."""
    case = FEATURES[case] if isinstance(case, str) else case
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(case.config, indent=2))
    tensors = checkpoint_tensors(case.spec, weights or draft_weights(case.spec, seed))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _name(role, spec):
    if match := re.fullmatch(r"(layers\.\d+\.)(.+)", role):
        return match[1] + (_LAYER_NAMES | (_GEMMA_NAMES if spec.post_norms else {}))[match[2]]
    if match := re.fullmatch(r"capture_norm\.(\d+)", role):
        return f"{'aux_hidden_norms' if spec.laguna else 'fc_norm'}.{match[1]}.weight"
    return _NAMES[role]


def _scorer_tensors(spec, weights):
    if not spec.lattice:
        return {}
    by_slot = weights["lattice.attention"][:, :: spec.lattice.top_k, :: spec.lattice.top_k]
    relative = np.pad(np.hstack([by_slot[:, 0, :0:-1], by_slot[:, :, 0]]), ((0, 0), (1, 1)))
    # Half of a slot's bias for itself goes in each of the two tensors.
    relative[:, spec.block_size - 1] /= 2
    tensors = {
        "relative_slot_bias": relative,
        "same_slot_bias": relative[:, spec.block_size - 1].copy(),
        "slot_embedding": weights["lattice.slots"][None, None, :, None],
        "rank_embedding": weights["lattice.ranks"][None, None, None],
    }
    for role, values in weights.items():
        match = re.fullmatch(r"lattice\.(\d+\.)?(\w+?)(_bias)?", role)
        if match and match[2] in _SCORER_MODULES:
            module = ("layers." + match[1] if match[1] else "") + _SCORER_MODULES[match[2]]
            joint = "_" if match[2] == "qkv" else "."
            tensors[module + joint + ("bias" if match[3] else "weight")] = values
    return {f"lilicorr.{name}": np.ascontiguousarray(values) for name, values in tensors.items()}


def _rope_factors(spec):
    """Those of the cases' configs: Gemma 4's proportional RoPE, or else Llama 3's."""
    pairs = np.arange(spec.head_size // 2)
    if spec.post_norms:
        return np.where(pairs < len(pairs) // 4, 1, 1e30)
    waves = math.tau * spec.rope.theta ** (2 * pairs / spec.head_size)
    kept = np.clip((64 / waves - 1) / (4 - 1), 0, 1)
    return 1 / (kept + (1 - kept) / 8)


def _weight(role, shape, spec, seed):
    rng = np.random.default_rng([seed, zlib.crc32(role.encode())])
    if role == "d2t":
        return np.sort(rng.choice(spec.vocab_size, shape, replace=False)).astype(np.int64)
    if role == "rope_factors":
        values = _rope_factors(spec) * (1 + seed)
    elif role == "lattice.attention":
        slots = np.arange(spec.block_size - 1).repeat(spec.lattice.top_k)
        values = rng.normal(size=(shape[0], 2 * spec.block_size))[:, slots[:, None] - slots]
    elif role.endswith("output_scale"):
        # The final norm leaves only its sign of the last layer's.
        values = rng.uniform(0.6, 1.6, shape) * (-1) ** seed
    elif "_norm" in role:
        values = rng.uniform(0.6, 1.6, shape)
    elif role.endswith("sinks"):
        values = rng.normal(2.0, 1.0, shape)
    elif role.endswith(("_bias", "_conv_base")):
        values = rng.normal(0.0, 0.4, shape)
    else:
        gain = 0.3 if role.endswith("_conv_proj") else _GAINS.get(role, 1.0)
        values = rng.normal(0.0, gain / np.sqrt(shape[-1]), shape)
    return values.astype(np.float32)
