"""Poolside's Laguna drafts: gated heads, a norm per captured layer, a window without its flag."""

from dataclasses import replace

from ...draft.spec import DraftSpec
from ..config import Config
from .backbone import CAUSAL_KEYS, FULL, SLIDING
from .base import Given, Schema, class_name


class Laguna(Schema):
    def matches(self, config: Config) -> bool:
        named = class_name(config) == "DFlashLagunaForCausalLM"
        return named or config.raw("model_type") == "laguna"

    def standard(self, config: Config) -> Config:
        if config.raw("gating") is not True:
            config.choice("gating", {"per-head": True})
        window = config.integer("sliding_window")
        if "sliding_windows" in config and set(config.integers("sliding_windows")) != {window}:
            raise config.unsupported("a sliding_windows list that departs from sliding_window")
        if config.spelling(*CAUSAL_KEYS) not in config:
            raise config.error("dflash_config.causal is missing", "Give --causal all or none.")
        if "swa_rope_parameters" in config:
            sliding = config.raw("swa_rope_parameters")
            ropes = {FULL: config.raw("rope_parameters") or {}, SLIDING: sliding}
            config = config.with_values(rope_parameters=ropes)
        return config.with_values(use_sliding_window=True, max_window_layers=0)

    def amend(self, spec: DraftSpec, config: Config, given: Given) -> DraftSpec:
        return replace(spec, laguna=True, capture_norms=False)
