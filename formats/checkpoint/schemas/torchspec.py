"""TorchSpec's layout: flat keys, defaults of its own, and no block size."""

from ..config import Config
from .backbone import quotient_head_size
from .base import Schema, class_name
from .rope import PARTIAL, whole_heads

_MODEL_TYPES = ("dflash", "qwen3_dflash2", "qwen3_dspark")
_SIGNS = ("target_num_hidden_layers", "_torchspec_version")
_DEFAULTS = {"mask_token_id": 151669, "rope_theta": 1e4, "input_embedding_scale": 1.0}
_DFLASH2 = {
    "block_size": 16,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
# Its DFlash and DSpark layers are full, bidirectional and SiLU, whatever these say.
_ONLY_DFLASH2 = ("layer_types", "use_sliding_window", "sliding_window", "is_causal", "hidden_act")


class TorchSpec(Schema):
    """`num_target_layers` counts the captured layers here, not the target's."""

    # Written whether `attention_mode` asks for MLA or not.
    ignored_keys = ("kv_lora_rank",)

    def matches(self, config: Config) -> bool:
        return config.raw("model_type") in _MODEL_TYPES or any(key in config for key in _SIGNS)

    def standard(self, config: Config) -> Config:
        names = f"{class_name(config)} {config.text('model_type', '')}".lower()
        # A DFlash2 that was exported for serving has z-lab's meaning of the key.
        if "target_num_hidden_layers" in config or "dflash2" not in names:
            depth = config.raw("target_num_hidden_layers")
            config = config.without("num_target_layers").with_values(num_target_layers=depth)
        config = config.with_defaults(head_dim=quotient_head_size(config), **_DEFAULTS)
        if config.raw(PARTIAL) == 0:
            config = config.with_values(use_rope=False)
        if "dflash2" in names:
            if "layer_types" in config:
                config = config.with_values(use_sliding_window=True)
            return whole_heads(config.with_defaults(**_DFLASH2))
        if "block_size" not in config:
            doubt = "TorchSpec keeps the block size in the run's config.yaml, so 16 is assumed"
            config.doubts["block_size"] = doubt
        if "dspark" in names:
            config = config.with_defaults(markov_rank=256)
        return whole_heads(config.without(*_ONLY_DFLASH2))
