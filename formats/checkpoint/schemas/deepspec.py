"""DeepSpec's layout, which NeMo's DSpark shares: the target's whole config, and flat keys."""

import math
from dataclasses import replace

from ...draft.spec import DraftSpec
from ..config import Config
from .backbone import FULL
from .base import SERVING_KEYS, Given, Schema, class_name, target_depth
from .rope import PARTIAL, whole_heads

_GEMMA_ROPE = {FULL: {"rope_type": "proportional", "rope_theta": 1e6, PARTIAL: 0.25}}


class DeepSpec(Schema):
    """Every draft guesses from the anchor's slot, with or without a Markov head."""

    ignored_keys = (
        *SERVING_KEYS,
        *("layer_types", "sliding_window", "use_sliding_window"),
        *("quantization_config", "kv_lora_rank"),
    )

    def matches(self, config: Config) -> bool:
        return "num_anchors" in config and "markov_rank" in config and "dflash_config" not in config

    def standard(self, config: Config) -> Config:
        config = config.with_defaults(projector_type="dspark")
        return whole_heads(config.without("final_logit_softcapping"))

    def amend(self, spec: DraftSpec, config: Config, given: Given) -> DraftSpec:
        """NeMo captures the last layer by default, after the final norm. DeepSpec never does."""
        if max(spec.target_layer_ids) + 1 != target_depth(config, given):
            return spec
        doubt = "the last layer is taken after the final norm, as NeMo Automodel trains it"
        config.doubts["after_final_norm"] = doubt
        return replace(spec, after_final_norm=True)


class Gemma4(DeepSpec):
    """Gemma 4's global layers as the backbone. Its norms and factors show as tensors."""

    def matches(self, config: Config) -> bool:
        is_gemma = config.text("model_type", "").startswith("gemma4")
        return class_name(config) == "Gemma4DSparkModel" or (is_gemma and super().matches(config))

    def standard(self, config: Config) -> Config:
        if not config.flag("attention_k_eq_v", False):
            raise config.unsupported("a Gemma 4 backbone without attention_k_eq_v")
        # Newer transformers saves the global layers' sizes for each layer, and drops their keys.
        layers = config.section("per_layer_config")
        layer = layers.section(*layers.names()[:1])
        kv_heads = layer.raw("num_key_value_heads") or config.raw("num_global_key_value_heads")
        config = config.with_values(
            head_dim=layer.integer("head_dim", config.integer("global_head_dim", 512)),
            num_key_value_heads=kv_heads,
            hidden_act=config.text("hidden_activation", "gelu_pytorch_tanh"),
        )
        return config.with_defaults(
            projector_type="dspark",
            rope_parameters=_GEMMA_ROPE,
            input_embedding_scale=math.sqrt(config.integer("hidden_size")),
        )

    def amend(self, spec: DraftSpec, config: Config, given: Given) -> DraftSpec:
        spec = replace(spec, post_norms=True, layer_scales=True, value_from_key=True)
        return super().amend(replace(spec, attention_scale=1.0), config, given)
