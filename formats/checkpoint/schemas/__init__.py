"""Checkpoint schemas: each trainer's config, read by that trainer's rules."""

import re

from ...draft.spec import DraftSpec
from ...errors import warn
from ..config import Config
from ..overrides import Overrides, flag_of
from .backbone import BLOCK_KEYS, CAUSAL_KEYS, FULL, LAYER_KEYS, MASK_KEYS, SLIDING, read_backbone
from .base import Given, Schema, TargetFacts, class_name, target_depth
from .deepspec import DeepSpec, Gemma4
from .heads import with_heads
from .laguna import Laguna
from .muse import Muse
from .qwen3_vl import Qwen3VL
from .rope import rope_section
from .specforge import SpecForge
from .speculators import Speculators
from .torchspec import TorchSpec
from .unknown_keys import DRAFT_TABLES, check_unread_keys
from .unsupported import refuse_class, refuse_keys
from .zlab import ZLab

__all__ = [
    "Given",
    "TargetFacts",
    "check_unread_keys",
    "draft_view",
    "has_gemma_layers",
    "is_draft_config",
    "read_spec",
    "refuse_unsupported",
    "target_depth",
    "unstated",
]

# In the order of detection. The last takes whatever the others leave.
_SCHEMAS = (
    *(Speculators(), Qwen3VL(), Laguna(), Muse(), SpecForge()),
    *(TorchSpec(), Gemma4(), DeepSpec(), ZLab()),
)
# The classes whose code was read. Any other may compute something that its keys do not show.
_KNOWN_CLASSES = re.compile(
    r"(Qwen3|Qwen3Omni|Qwen3VL|Gemma4|Lfm2|Ling|MiniMax)?"
    r"(DFlash|DFlash2|DFlash2Beam|DFlash2Ricursive|DSpark|LiLiCorr)(DraftModel|Model|Speculator)"
    r"|(DFlash)?MuseGlimmerAssistantModel|DFlashLagunaForCausalLM"
    r"|Qwen3VLForConditionalGenerationDFlash"
)
_DRAFT_KEYS = (*DRAFT_TABLES, "speculators_model_type", *LAYER_KEYS)


def draft_view(config: Config) -> Config:
    """`config` with its nested objects in the order that every schema consults them."""
    # A table may be a config of its own, whose type says nothing of the checkpoint's layout.
    view = config.section(*DRAFT_TABLES).over(config)
    view = view.with_values(model_type=config.raw("model_type"))
    return view.over(_schema_of(view).layer_config(view))


def is_draft_config(config: Config) -> bool:
    """Whether its class or its keys are a draft's."""
    named = re.search("dflash|dspark|lilicorr|draftmodel", class_name(config), re.IGNORECASE)
    return bool(named) or any(key in config for key in _DRAFT_KEYS)


def has_gemma_layers(config: Config) -> bool:
    """Whether its tensors go by Gemma's names."""
    return isinstance(_schema_of(config), Gemma4)


def refuse_unsupported(config: Config) -> None:
    """Refuse by name what the config alone shows to be unimplemented."""
    refuse_class(config)
    refuse_keys(config.without(*_schema_of(config).ignored_keys))


def read_spec(config: Config, given: Given, overrides: Overrides) -> tuple[DraftSpec, Config]:
    """The draft that `config` describes, and the config under z-lab's rules."""
    schema = _schema_of(config)
    if (name := class_name(config)) and not _KNOWN_CLASSES.fullmatch(name):
        warn(f"{config.path}: the class {name[:80]} is unknown, so its keys and tensors decide")
    config = schema.standard(_with_flags(config.without(*schema.ignored_keys), overrides))
    spec = with_heads(read_backbone(config, given), config, given)
    spec = overrides.apply(schema.amend(spec, config, given))
    if spec.mask_token_id >= spec.vocab_size:
        cause = f"mask_token_id is {spec.mask_token_id}, and there are {spec.vocab_size} tokens"
        raise config.error(cause, "Give the right id with --mask-token-id.")
    for setting, doubt in config.doubts.items():
        if setting not in overrides.given():
            flag = flag_of(f"no_{setting}" if getattr(spec, setting, None) is True else setting)
            warn(f"{config.path}: {doubt}; if the draft was trained otherwise, give {flag}")
    return spec, config


def unstated(config: Config) -> list[str]:
    """The fields of `Overrides` for which `config` has no value at all."""
    stated = {
        "mask_token_id": config.spelling(*MASK_KEYS) in config,
        "target_layers": config.spelling(*LAYER_KEYS) in config,
        "block_size": config.spelling(*BLOCK_KEYS) in config,
        "rope_theta": any(
            "rope_theta" in rope_section(config, kind).over(config) for kind in (FULL, SLIDING)
        ),
    }
    return [name for name, found in stated.items() if not found]


def _schema_of(config: Config) -> Schema:
    return next(schema for schema in _SCHEMAS if schema.matches(config))


def _with_flags(config: Config, flags: Overrides) -> Config:
    """What a flag gives, the config need not: it may lack the value, or have an unusable one."""
    for keys, value in (
        (MASK_KEYS, flags.mask_token_id),
        (LAYER_KEYS, flags.target_layers and list(flags.target_layers)),
        (CAUSAL_KEYS, flags.causal and flags.causal == "all"),
    ):
        if value is not None:
            config = config.without(*keys).with_values(**{keys[0]: value})
    return config.with_defaults(rope_theta=flags.rope_theta, block_size=flags.block_size)
