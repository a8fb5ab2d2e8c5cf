"""The Muse Glimmer assistant of transformers: flat keys, and every layer bidirectional."""

from ..config import Config
from ..spec import DraftSpec, Layer
from .backbone import Given, read_backbone, sliding_layers

ARCHITECTURES = ("MuseGlimmerAssistantModel",)
_DEFAULTS = {"rms_norm_eps": 1e-5, "sliding_window": 2048, "max_position_embeddings": 131072}


def read(config: Config, given: Given) -> DraftSpec:
    """The draft that `config` describes. Its vocabulary size comes from the target."""
    config = config.over(Config(config.path, _DEFAULTS))
    window = config.integer("sliding_window")
    layers = [Layer(window if slides else None) for slides in sliding_layers(config, 0)]
    return read_backbone(config, given, layers)
