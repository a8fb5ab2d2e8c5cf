"""The layout of vLLM's speculators library: the backbone nested, layer ids counting inputs."""

from dataclasses import replace

from ..config import Config
from ..spec import DraftSpec
from .backbone import SLIDING, Given, read_backbone
from .heads import with_markov
from .rope import read_rope, rope_section
from .zlab import read_layers

KIND_KEY = "speculators_model_type"


def read(config: Config, given: Given) -> DraftSpec:
    """The draft that `config` describes."""
    dspark = config.choice(KIND_KEY, {"dflash": False, "dspark": True})
    causal_sliding = not config.flag("sliding_window_non_causal", False)
    layers = read_layers(config, causal_sliding=causal_sliding)
    spec = read_backbone(config, given, layers, block_size=8)
    if SLIDING in config.section("rope_parameters"):
        # The library builds one rotation, from this entry, for all layers.
        rope = read_rope(config, rope_section(config, SLIDING), spec.head_size)
        spec = replace(spec, rope=rope, sliding_rope=None)
    return with_markov(spec, config, given, default_rank=256) if dspark else spec
