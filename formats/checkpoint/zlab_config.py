"""A `DraftSpec` as a config in z-lab's layout, which the authors' `dflash` package loads."""

from dataclasses import asdict
from typing import Any

from ..draft.spec import DraftSpec
from .config import Config
from .overrides import Overrides
from .schemas import Given, draft_view, read_spec
from .schemas.backbone import FULL, SLIDING


def zlab_config(spec: DraftSpec, target_layers: int) -> dict[str, Any]:
    """That of a plain DFlash draft."""
    windows = [layer.window for layer in spec.layers if layer.window]
    draft: dict[str, Any] = {
        "mask_token_id": spec.mask_token_id,
        "target_layer_ids": list(spec.target_layer_ids),
        "input_embedding_scale": spec.embedding_scale,
    }
    if spec.logit_scale != 1:
        draft["output_multiplier"] = spec.logit_scale
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": spec.rope.theta}
    if spec.rope.yarn:
        rope |= {"rope_type": "yarn", "factor": spec.rope.factor, **asdict(spec.rope.yarn)}
        rope["original_max_position_embeddings"] = rope.pop("original_context")
    elif spec.rope.factor != 1:
        rope |= {"rope_type": "linear", "factor": spec.rope.factor}
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "block_size": spec.block_size,
        "dflash_config": draft,
        "num_target_layers": target_layers,
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.ffn_size,
        "hidden_act": "silu",
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": spec.head_count,
        "num_key_value_heads": spec.kv_head_count,
        "head_dim": spec.head_size,
        "rms_norm_eps": spec.rms_eps,
        "max_position_embeddings": spec.context_length,
        "layer_types": [SLIDING if layer.window else FULL for layer in spec.layers],
        "use_sliding_window": bool(windows),
        "sliding_window": max(windows, default=None),
        "rope_parameters": rope,
        # Where transformers 4 looks for it.
        "rope_theta": spec.rope.theta,
    }
    if any(layer.causal != bool(layer.window) for layer in spec.layers):
        config["is_causal"] = spec.layers[0].causal
    return config


def spec_of(config: Config) -> DraftSpec:
    """The draft that a `zlab_config` describes."""
    return read_spec(draft_view(config), Given(), Overrides())[0]
