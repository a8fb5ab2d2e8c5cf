"""Qwen3-VL's drafts: the target's whole config, and the draft's depth in `dflash_config`."""

from ..config import Config
from .backbone import SLIDING
from .base import Schema, class_name

# All that the draft's layers take from the target's. Its depth and its windows are not theirs.
_FROM_THE_TARGET = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("vocab_size", "hidden_act", "rms_norm_eps", "attention_bias", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)


class Qwen3VL(Schema):
    """The layers are Qwen3's, and are bidirectional even where they slide."""

    # Exports keep the switch and may leave the head out, so the tensors decide.
    ignored_keys = ("enable_confidence_head",)

    def matches(self, config: Config) -> bool:
        named = class_name(config) == "Qwen3VLForConditionalGenerationDFlash"
        return named or config.raw("model_type") == "qwen3_vl_dflash"

    def layer_config(self, config: Config) -> Config:
        text = config.section("text_config")
        values = {key: text.raw(key) for key in _FROM_THE_TARGET}
        depth = text.raw("num_hidden_layers")
        return config.section().with_values(**values, num_target_layers=depth)

    def standard(self, config: Config) -> Config:
        slides = SLIDING in config.texts("layer_types")
        return config.with_defaults(use_sliding_window=slides, is_causal=False)
