"""From file names to checked, loaded models."""

import os
from collections.abc import Sequence
from dataclasses import replace

from ..cython_ext.compute import Compute
from ..cython_ext.context import Context
from ..formats.draft_file import DraftFile, require_sound
from ..formats.errors import DFlashError, StrPath, warn
from ..formats.hub import resolve_gguf
from ..formats.proposer_file import ProposerFile, read_proposer
from ..formats.swap import noticing_a_swap
from ..formats.target_file import TargetFile, read_target
from ..formats.target_memory import expert_use
from ..validate import require_runnable
from ..validate.memory import AUTO_ROWS, DEFAULT_CONTEXT
from .checks import check_type, native_errors
from .core.scheduler import Scheduler
from .devices import open_compute
from .memory import dflash_footprint, model_footprint
from .options import EngineConfig
from .planning.planner import Planner
from .planning.rows import Limits
from .proposers.dflash.model import DFlashModel
from .proposers.dflash.proposer import DFlash
from .proposers.dflash.weights import load_weights
from .proposers.protocol import Proposer
from .proposers.small_model import SmallModel
from .target.model import LanguageModel

# A hybrid keeps a state for each row that it may roll back, so many slots get fewer rows each.
_LEAST_AUTO_ROWS = 4


def open_pair(target: StrPath, draft: StrPath | None) -> tuple[TargetFile, ProposerFile | None]:
    """Read both headers, and refuse a draft that would make native code abort."""
    check_type("target", target, str | os.PathLike, "a path")
    check_type("draft", draft, str | os.PathLike | None, "a path")
    with noticing_a_swap(draft, target):
        target_file = read_target(resolve_gguf(target))
        if draft is None:
            return target_file, None
        draft_file = read_proposer(resolve_gguf(draft, draft=True))
    if isinstance(draft_file, DraftFile):
        require_sound(draft_file)
    require_runnable(draft_file, target_file)
    return target_file, draft_file


def context_size(target: TargetFile, config: EngineConfig) -> int:
    """The tokens that each generation has room for."""
    return config.context or min(target.context_length, DEFAULT_CONTEXT)


def load_alone(file: TargetFile, config: EngineConfig, layers: Sequence[int] = ()) -> LanguageModel:
    """A model that verifies no guesses."""
    size = context_size(file, config)
    compute = open_compute(config, model_footprint(file, config, size, 0))
    return LanguageModel(compute, file, config, size, layers)


def load_dflash(
    compute: Compute,
    draft: DraftFile,
    target: TargetFile,
    target_context: Context | None,
    config: EngineConfig,
    size: int,
) -> DFlashModel:
    """A draft for texts of `size` tokens, which has run once."""
    with native_errors(draft.path, "loading it", "Check it with `dflash-gguf validate`."):
        weights = load_weights(compute, draft, target, target_context)
        model = DFlashModel(compute, draft.spec, weights, config, size)
        model.warm_up()
    return model


def load_scheduler(
    target: TargetFile, draft: ProposerFile | None, config: EngineConfig
) -> Scheduler:
    """A scheduler that is ready for rounds of `config.width`."""
    for file in (target, draft):
        if config.slots > 1 and isinstance(file, TargetFile) and not file.shares_cache:
            warn(f"{file.path}: libllama cannot batch it, so one generation runs at a time")
            config = replace(config, parallel=1, conversations=1)
    size = context_size(target, config)
    if size > target.context_length:
        warn(
            f"{target.path}: it was trained on {target.context_length} tokens, "
            f"so later in a context of {size} its text may fall apart"
        )
    auto_rows = max(AUTO_ROWS // config.parallel, _LEAST_AUTO_ROWS)
    rows = auto_rows if config.width == "auto" else config.width
    footprint = model_footprint(target, config, size, rows - 1)
    if isinstance(draft, DraftFile):
        footprint += dflash_footprint(draft, config, size)
    elif draft:
        footprint += model_footprint(draft, config, size, 0)
    compute = open_compute(config, footprint)

    layers = draft.spec.taps(target.layer_count) if isinstance(draft, DraftFile) else ()
    model = LanguageModel(compute, target, config, size, layers, rows)
    proposer: Proposer | None = None
    if draft:
        _check_same_text(model, config)
    if isinstance(draft, DraftFile):
        dflash = load_dflash(compute, draft, target, model.context, config, size)
        proposer = DFlash(dflash, model.context, draft.path)
    elif draft:
        proposer = SmallModel(LanguageModel(compute, draft, config, size), target.vocab_size)
    limits = Limits(
        chunk=model.chunk,
        outputs=model.max_outputs,
        guesses=model.context.snapshots or AUTO_ROWS - 1,
        equal_lengths=model.recurrent,
    )
    planner = Planner(limits, config.parallel, expert_use(target))
    return Scheduler(model, proposer, planner)


def _check_same_text(target: LanguageModel, config: EngineConfig) -> None:
    """Refuse or warn where the target, and not an option, lets a draft change the text."""
    path = target.file.path
    if not target.context.causal:
        cause = "it is not causal, so a draft would change its text"
        raise DFlashError(path, cause, "Run it without a draft.")
    asks_for_ggml = config.cache_type == "f32" or config.flash_attention is False
    if target.compute.kernels and not (asks_for_ggml or target.context.exact):
        warn(
            f"{path}: part of it runs on ggml's kernels, so where two tokens nearly tie, "
            "drafted text may differ from plain"
        )
