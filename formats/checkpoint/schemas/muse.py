"""The Muse Glimmer assistant of transformers: flat keys, and every layer bidirectional."""

from ..config import Config
from .base import Schema, class_name


class Muse(Schema):
    """Its vocabulary size comes from the target."""

    def matches(self, config: Config) -> bool:
        named = class_name(config).endswith("MuseGlimmerAssistantModel")
        return named or config.raw("model_type") == "muse_glimmer_assistant"

    def standard(self, config: Config) -> Config:
        config = config.with_values(use_sliding_window=True, max_window_layers=0, is_causal=False)
        return config.with_defaults(
            rms_norm_eps=1e-5, sliding_window=2048, max_position_embeddings=131072
        )
