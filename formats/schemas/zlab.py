"""z-lab's layout, old and nested, which SpecForge, DSpark exports and MiMo share."""

from .. import limits
from ..config import Config
from ..errors import warn
from ..spec import DraftSpec, Layer
from .backbone import Given, read_backbone, sliding_layers
from .heads import with_markov, with_selector

_DSPARK = (
    "DSparkDraftModel",
    "DSparkSpeculator",
    "Lfm2DSparkDraftModel",
    "LingDSparkModel",
    "Qwen3DSparkModel",
)
_DFLASH2 = "DFlash2DraftModel"
ARCHITECTURES = ("DFlashDraftModel", _DFLASH2, *_DSPARK)


def read(config: Config, given: Given) -> DraftSpec:
    """The draft that `config` describes."""
    spec = read_backbone(config, given, read_layers(config))
    names = config.texts("architectures")
    if _DFLASH2 in names or "selector_rank" in config:
        spec = with_selector(spec, config)
    by_projector = config.choice("projector_type", {"dflash": False, "dspark": True}, "dflash")
    if by_projector or set(names) & set(_DSPARK):
        spec = with_markov(spec, config, given, default_rank=0)
    return spec


def read_layers(config: Config, *, causal_sliding: bool = True) -> list[Layer]:
    """Each layer's window and causality. Unless the config says, only sliding layers are causal."""
    first_sliding = config.integer("max_window_layers", 28, low=0)
    window_on = config.flag("use_sliding_window", False)
    windowless = config.is_null("sliding_window")
    window = None
    if config.flag("use_swa", False):
        first_sliding = 0
        window = config.integer(
            "swa_window_size" if "swa_window_size" in config else "sliding_window"
        )
    elif window_on and not windowless:
        window = config.integer("sliding_window", 4096)
    sliding = sliding_layers(config, first_sliding if window else limits.LAYERS)
    if any(sliding) and not window:
        warn(
            f"{config.path}: sliding layers get no window, as in the authors' code, unless "
            "use_sliding_window is true and sliding_window is set"
        )
    return [
        Layer(
            window if slides else None,
            config.flag("is_causal", config.flag("causal", slides and causal_sliding)),
        )
        for slides in sliding
    ]
