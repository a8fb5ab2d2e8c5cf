"""From file names to checked, loaded models."""

from collections.abc import Sequence
from dataclasses import replace

from ...formats.errors import DFlashError, StrPath, warn
from ...formats.hub.model_ref import NO_DRAFT
from ...formats.hub.resolve import resolve_gguf
from ...formats.target.adapter import with_adapter
from ...formats.target.file import TargetFile, read_target
from ...formats.target.head import HeadFile
from ...formats.target.memory import expert_use
from ...validate import require_runnable
from ...validate.kinds import Draft, own_head, read_any_draft
from ...validate.memory import AUTO_ROWS, DEFAULT_CONTEXT
from ...validate.swap import noticing_a_swap
from ..checks import RUNNING_FIX, native_errors
from ..core.scheduler import Scheduler
from ..options import EngineArgs, EngineConfig
from ..planning.planner import Planner
from ..planning.rows import PassLimits
from ..target.model import LanguageModel
from ..target.slot import RecurrentSlot
from ..target.trial_load import try_loading
from .devices import open_compute
from .drafts import load_proposer
from .memory import draft_footprint, model_footprint, states_to_save, widest_round


def open_pair(target: StrPath, draft: StrPath | None) -> tuple[TargetFile, Draft | None]:
    """Read both headers, and refuse a draft that would make native code abort.

    With no `draft`, it is the head inside the target, if there is one.
    """
    with noticing_a_swap(draft, target):
        target_file = read_target(resolve_gguf(target))
        if draft is None or draft == NO_DRAFT:
            return target_file, own_head(target_file) if draft is None else None
        path = resolve_gguf(draft, draft=True, target=target_file.path)
        opened = read_any_draft(path, target=target_file)
    require_runnable(opened, target_file)
    return target_file, opened


def context_size(target: TargetFile, config: EngineConfig) -> int:
    """The tokens that each generation has room for."""
    return config.context or min(target.context_length, DEFAULT_CONTEXT)


def load_alone(
    file: TargetFile, config: EngineConfig, layers: Sequence[int] = (), head: HeadFile | None = None
) -> LanguageModel:
    """A model that verifies no guesses. `head` is one inside it."""
    size = context_size(file, config)
    compute = open_compute(config, model_footprint(file, config, size, 0))
    return LanguageModel(compute, file, config, size, layers, head=head)


def within_batching(target: TargetFile, draft: Draft | None, args: EngineArgs) -> EngineArgs:
    """`args` with one slot, if libllama cannot give this pair more."""
    if args.slots == 1 or (target.shares_cache and (not draft or draft.batches)):
        return args
    path = draft.file.path if draft and target.shares_cache else target.path
    warn(f"{path}: libllama cannot batch it, so one generation runs at a time")
    return replace(args, parallel=1, conversations=1)


def load_scheduler(target: TargetFile, draft: Draft | None, config: EngineConfig) -> Scheduler:
    """A scheduler that is ready for rounds of `config.width`."""
    if config.lora is not None:
        target = with_adapter(target, config.lora)
    size = context_size(target, config)
    if size > target.context_length:
        warn(
            f"{target.path}: it was trained on {target.context_length} tokens, "
            f"so later in a context of {size} its text may fall apart"
        )
    rows = widest_round(config)
    footprint = model_footprint(target, config, size, rows - 1)
    if draft:
        footprint += draft_footprint(draft, config, size)
    compute = open_compute(config, footprint)

    if draft and draft.head and draft.head.inside:
        draft = _unless_broken(draft, target, compute.threads)
    taps, head = (draft.taps(target), draft.head) if draft else ((), None)
    model = LanguageModel(compute, target, config, size, taps, rows, head)
    proposer = None
    if draft:
        _check_same_text(model, config)
        proposer = load_proposer(draft, model, config)
    if recurrent := [slot for slot in model.slots if isinstance(slot, RecurrentSlot)]:
        with native_errors(target.path, "running it", RUNNING_FIX):
            most = states_to_save(model.state_bytes(), config.slots)
        for slot in recurrent:
            slot.most_saved = most
    limits = PassLimits(
        chunk=model.chunk,
        outputs=model.max_outputs,
        guesses=model.context.snapshots or AUTO_ROWS - 1,
        equal_lengths=model.recurrent,
    )
    planner = Planner(limits, config.parallel, expert_use(target))
    if config.width != 1:
        with native_errors(target.path, "running it", RUNNING_FIX):
            planner.start_from(model.time_one_row())
    return Scheduler(model, proposer, planner)


def _unless_broken(draft: Draft, target: TargetFile, threads: int) -> Draft | None:
    """A model must run whatever is wrong with the head inside it."""
    if failure := try_loading(target, draft.taps(target), threads, draft.head).head_failure:
        warn(f"{target.path}: its MTP head is not used, since libllama cannot run it: {failure}")
        return None
    return draft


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
