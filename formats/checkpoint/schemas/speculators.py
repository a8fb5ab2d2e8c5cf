"""The layout of vLLM's speculators library: the backbone nested, layer ids counting inputs."""

from ... import limits
from ..config import Config
from .backbone import SLIDING, quotient_head_size
from .base import SERVING_KEYS, Schema, class_name
from .rope import whole_heads

_KIND_KEY = "speculators_model_type"
_DEFAULTS: dict[str, dict[str, object]] = {
    "dflash": {},
    "dspark": {"markov_rank": 256},
    "dflash2": {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
        "sliding_window_non_causal": True,
    },
}


class Speculators(Schema):
    """The layers are always Qwen3's. The backbone's `model_type` only picks its defaults."""

    ignored_keys = (*SERVING_KEYS, "final_logit_softcapping", "use_swa")

    def matches(self, config: Config) -> bool:
        return _KIND_KEY in config or "transformer_layer_config" in config

    def layer_config(self, config: Config) -> Config:
        return config.section("transformer_layer_config")

    def standard(self, config: Config) -> Config:
        named = [kind for kind in _DEFAULTS if kind in class_name(config).lower()]
        kind = config.choice(_KIND_KEY, {k: k for k in _DEFAULTS}, max(named, default="dflash"))
        # The library embeds with a bare table, whatever the target does.
        config = config.with_defaults(block_size=8, input_embedding_scale=1.0, **_DEFAULTS[kind])
        config = config.with_values(projector_type=kind)
        if "sample_from_anchor" not in config:
            config = config.with_values(sample_from_anchor=_anchor_guesses(config, kind))
        if SLIDING in (ropes := config.section("rope_parameters")):
            # The library builds one rotation, from this entry, for all layers.
            config = config.with_values(rope_parameters=ropes.raw(SLIDING))
        if "qwen" not in config.section("transformer_layer_config").text("model_type", "qwen3"):
            config = config.with_defaults(
                head_dim=quotient_head_size(config),
                use_sliding_window="sliding_window" in config,
                max_window_layers=limits.LAYERS,
            )
        if not config.flag("use_sliding_window", False) or config.is_null("sliding_window"):
            config = config.without("layer_types")  # Such layers were trained as full ones.
        if config.flag("sliding_window_non_causal", False):
            config = config.with_defaults(is_causal=False)
        return whole_heads(config)


def _anchor_guesses(config: Config, kind: str) -> bool:
    """Before the key existed, slot 0 was never trained. The library now defaults it otherwise."""
    if kind != "dspark":
        return False
    for method in config.section("speculators_config").objects("proposal_methods"):
        return method.raw("speculative_tokens") == config.integer("block_size")
    doubt = "sample_from_anchor is absent, so the anchor's position is taken to make no guess"
    config.doubts["sample_from_anchor"] = doubt
    return False
