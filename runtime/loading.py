"""From file names to a checked, loaded target and draft."""

import os

import numpy as np

from ..cython_ext.compute import Compute
from ..cython_ext.context import Context
from ..formats.draft_file import DraftFile, open_draft
from ..formats.errors import DFlashError, StrPath, warn
from ..formats.hub import resolve_gguf
from ..formats.swap import noticing_a_swap
from ..formats.target_file import TargetFile, read_target
from ..validate import require_runnable
from .checks import check_type, native_errors
from .decoder import Decoder
from .draft_state import DraftState
from .draft_weights import load_weights
from .options import Setup, Width
from .planner import AUTO_ROWS
from .target_cache import TargetCache


def open_pair(target: StrPath, draft: StrPath | None) -> tuple[TargetFile, DraftFile | None]:
    """Read both headers, and refuse a draft that would make native code abort."""
    check_type("target", target, str | os.PathLike, "a path")
    check_type("draft", draft, str | os.PathLike | None, "a path")
    with noticing_a_swap(draft, target):
        target_file = read_target(resolve_gguf(target))
        draft_file = None if draft is None else open_draft(resolve_gguf(draft))
    if draft_file:
        require_runnable(draft_file, target_file)
    return target_file, draft_file


def load_draft(
    compute: Compute,
    draft: DraftFile,
    target: TargetFile,
    lender: Context | None,
    setup: Setup,
    context: int,
) -> DraftState:
    """Load a draft and run it once, which repacks its weights before anything is timed."""
    with native_errors(draft.path, "loading it", "Check it with `dflash-gguf validate`."):
        weights = load_weights(compute, draft, target, lender)
        state = DraftState(compute, draft.spec, weights, setup, context)
        state.append(np.zeros((1, draft.spec.feature_size), np.float32), [0])
        state.propose(0, 1, 2)
        state.wipe()
    return state


def load_decoder(target: StrPath, draft: StrPath | None, setup: Setup, width: Width) -> Decoder:
    """A decoder that is ready for rounds of `width`."""
    target_file, draft_file = open_pair(target, draft)
    if draft_file is None:
        return Decoder(TargetCache(target_file, setup, (), 1), None, None)
    rows = AUTO_ROWS if width == "auto" else width
    cache = TargetCache(target_file, setup, draft_file.spec.taps(target_file.layer_count), rows)
    _check_same_text(cache, setup)
    state = load_draft(cache.compute, draft_file, target_file, cache.context, setup, cache.size)
    return Decoder(cache, state, draft_file.path)


def _check_same_text(target: TargetCache, setup: Setup) -> None:
    """Refuse or warn where the target, and not an option, lets a draft change the text."""
    path = target.file.path
    if not target.context.causal:
        cause = "it is not causal, so a draft would change its text"
        raise DFlashError(path, cause, "Run it without a draft.")
    asks_for_ggml = setup.cache_type == "f32" or setup.flash_attention is False
    if target.compute.kernels and not (asks_for_ggml or target.context.exact):
        warn(
            f"{path}: part of it runs on ggml's kernels, so where two tokens nearly tie, "
            "drafted text may differ from plain"
        )
