"""The members of the family that are not implemented, so that each is refused by its name."""

import re

from ..config import Config
from .base import class_name

_DOMINO = "Domino (a DFlash backbone with a GRU head)"
_MLA = "an MLA (multi-head latent attention) backbone"
_MIXTURE = "a mixture-of-experts backbone"
_XPRESS = "XPress (a DFlash backbone with a refiner head)"
_DSPINE = "DSpine"

# Patterns of class names.
_CLASSES = {
    "Domino": _DOMINO,
    "XPress": _XPRESS,
    "DSpine": _DSPINE,
    "MiniMaxM3DSpark|DSparkMiniMax": "a MiniMax-M3 backbone",
    "DeepseekV4|DSparkV4": "a DeepSeek-V4 backbone",
    "K3DSpark|K3DFlash|Glm5_2DSpark|MistralLarge4|GigaChat4|DSparkMLA": _MLA,
    "Ernie5_5": _MIXTURE,
    "Inkling2DSpark": "an Inkling 2 backbone",
    "MuseSparkDSpark": "a Muse Spark backbone",
}
# Keys that switch a feature on.
_KEYS = {
    "gru_hidden_dim": _DOMINO,
    "gru_hidden_size": _DOMINO,
    "xpress_rank": _XPRESS,
    "dspine_config": _DSPINE,
    "transfer_dim": _DSPINE,
    "use_heterogeneous_kv": "DFlare (separate projections for context rows)",
    "use_hc": "a backbone with hyper-connections",
    "enable_moe_block": _MIXTURE,
    "mtp_t1_residual": "a residual from the target's MTP layer",
    "context_window": "a window that is counted from the anchor (context_window)",
    "layer_configs": "SpecForge's layout with layer_configs",
    "layers": "SpecForge's layout with a layers object",
}
# Keys that may have only these values.
_VALUES = {
    "attention_mode": ("gqa", "mha"),
    "conditioning_source": ("target_hidden", "hidden_states"),
    "confidence_head_input": ("post_norm",),
    "dspark_fixup_head_type": ("markov",),
    "algorithm": ("dflash", "dflash2", "dspark", "lilicorr"),
}
# Patterns of tensor names.
_TENSORS = {
    r"prefix_gru|corrector\.": _DOMINO,
    r"refiner_head|xpress_head": _XPRESS,
    r"\.experts\.": _MIXTURE,
    r"kv_a_proj": _MLA,
    r"log_snr": "log-SNR conditioning",
    r"feedforward_layernorm": "a Gemma backbone in a class other than Gemma4DSparkModel",
}


def refuse_quantised(config: Config) -> None:
    """Packed weights and their scales would be misread as plain ones."""
    section = config.section("quantization_config")
    if "quantization_config" in config:
        method = section.text("quant_algo", section.text("quant_method", "unnamed method"))
        cause = f"pre-quantised checkpoints ({method[:80]}) are not supported"
        raise config.error(cause, "Use the checkpoint that it was made from, or a published GGUF.")


def refuse_class(config: Config) -> None:
    """Refuse the classes that are known to compute something else."""
    for pattern, feature in _CLASSES.items():
        if re.search(pattern, class_name(config), re.IGNORECASE):
            raise config.unsupported(feature)


def refuse_keys(config: Config) -> None:
    """Refuse the keys that change the maths in a way that is not implemented."""
    refuse_quantised(config)
    for key, feature in _KEYS.items():
        if config.raw(key):
            raise config.unsupported(feature)
    if config.raw("projector_type") == "domino":
        raise config.unsupported(_DOMINO)
    if config.text("attention_mode", "mla" if "kv_lora_rank" in config else "gqa").lower() == "mla":
        raise config.unsupported(_MLA)
    for key, values in _VALUES.items():
        config.choice(key, dict.fromkeys(values), values[0])
    if "hidden_size" not in config and "text_config" in config:
        raise config.unsupported("a draft with its sizes under text_config, other than Qwen3-VL's,")
    if config.section("draft_residual").text("kind", "standard") != "standard":
        raise config.unsupported("a backbone with another kind of residual (draft_residual)")
    if not config.flag("use_aux_hidden_state", True):
        raise config.unsupported("a draft that reads no captured layers (use_aux_hidden_state)")


def feature_of_tensor(name: str) -> str | None:
    """The unimplemented feature that a tensor with no role belongs to, if it is a known one."""
    return next(
        (feature for pattern, feature in _TENSORS.items() if re.search(pattern, name)), None
    )
