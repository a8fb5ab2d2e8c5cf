"""SpecForge's `spec_config` layout, which spells z-lab's keys in other objects."""

from ..config import Config
from .base import Schema
from .rope import whole_heads

_ALGORITHMS = {name: name for name in ("dflash", "dflash2", "dspark")}


class SpecForge(Schema):
    """`draft_view` has already brought the keys of `spec_config` to the top."""

    def matches(self, config: Config) -> bool:
        return "spec_config" in config

    def standard(self, config: Config) -> Config:
        if config.section("spec_config").raw("schema_version") != 1:
            raise config.unsupported("a spec_config other than that of schema_version 1")
        for key, kinds in {
            "attention_config": ("gqa", "mha"),
            "residual_config": ("standard",),
            "ffn_config": ("dense",),
        }.items():
            if (kind := config.section(key).text("type", kinds[0]).lower()) not in kinds:
                raise config.unsupported(f"{key} of type {kind[:80]!r}", kinds)
        return whole_heads(config).with_values(
            projector_type=config.choice("algorithm", _ALGORITHMS),
            is_causal=config.section("attention_config").raw("is_causal"),
        )
