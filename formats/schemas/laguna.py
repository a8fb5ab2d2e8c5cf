"""Poolside's Laguna drafts: gated heads, a norm per captured layer, a window without its flag."""

from dataclasses import replace

from ..config import Config
from ..spec import DraftSpec, Layer
from .backbone import Given, read_backbone, sliding_layers

ARCHITECTURES = ("DFlashLagunaForCausalLM",)


def read(config: Config, given: Given) -> DraftSpec:
    """The draft that `config` describes."""
    config.choice("gating", {"per-head": True})
    window = config.integer("sliding_window")
    if "sliding_windows" in config and set(config.integers("sliding_windows")) != {window}:
        raise config.unsupported("a sliding_windows list that departs from sliding_window")
    if "causal" not in config:
        raise config.error("dflash_config.causal is missing", "Add it, as true or false.")
    causal = config.flag("causal", True)
    layers = [Layer(window if slides else None, causal) for slides in sliding_layers(config, 0)]
    return replace(read_backbone(config, given, layers), laguna=True)
