"""z-lab's layout, which SpecForge, NeMo Automodel, Model-Optimizer and MiMo write too."""

from ..config import Config
from .backbone import FULL
from .base import Schema, class_name
from .rope import PARTIAL, rope_section, whole_heads

_MIMO_KEYS = ("attention_value_scale", "backbone_rotary_base")


class ZLab(Schema):
    """These cannot be told apart by their configs, and differ in no rule that a config shows."""

    def standard(self, config: Config) -> Config:
        """Their code rotates whole heads, though transformers 5 copies a target's factor along.

        Under transformers 4 that code fails on the key, so at top level it is someone's choice.
        """
        if class_name(config).startswith("Qwen3DFlash"):  # NeMo's, which needs transformers 5
            return whole_heads(config)
        copied = rope_section(config, FULL).number(PARTIAL, 1.0) != 1
        if not copied or any(key in config for key in _MIMO_KEYS):
            return config
        standard = whole_heads(config)
        if standard is not config and "rope_dim" not in config:
            doubt = f"{PARTIAL} is ignored, as in the authors' code, and whole heads rotate"
            config.doubts["rope_dims"] = doubt
        return standard
