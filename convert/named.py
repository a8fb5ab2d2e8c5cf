"""Any name of a target or a draft, as a GGUF's. A checkpoint is converted once, into the cache."""

import inspect
import logging
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ..formats.errors import DFlashError, RoleError, StrPath, printable
from ..formats.files import user_path
from ..formats.hub.client import HubError, cached_copy, cached_snapshot
from ..formats.hub.model_ref import NO_DRAFT, ModelRef
from ..formats.hub.remote import header_reader
from ..formats.hub.resolve import find_gguf, gguf_or_checkpoint, names_gguf
from ..formats.install import has_runtime
from ..formats.target.file import read_target
from ..validate import require_runnable
from ..validate.findings import fill_fix
from ..validate.kinds import read_any_draft
from ..validate.known_drafts import drafts_to_try
from ..validate.swap import checkpoint_role, noticing_a_swap
from .cached_checkpoint import cache_entry
from .conversion import Conversion, Progress
from .model import convert_model
from .types import DEFAULT_TYPE, RECIPES, SMALL_MODEL_TYPE


@dataclass(frozen=True)
class Reporter:
    """Hears of each draft that is chosen, and of each conversion."""

    note: Callable[[str], object]
    progress: Progress


TO_THE_LOG = Reporter(logging.getLogger(__name__).info, lambda *_: None)


def gguf_pair(
    target: StrPath, draft: StrPath | None, reporter: Reporter = TO_THE_LOG
) -> tuple[StrPath, StrPath | None]:
    """Names of GGUFs. A draft of None or `none` stays so, and `auto` may become `none`."""
    with noticing_a_swap(draft, target):
        target_gguf = as_gguf(target, None, reporter)
        if draft == "auto":
            return target_gguf, _best_draft(target_gguf, reporter)
        if draft is None or draft == NO_DRAFT:
            return target_gguf, draft
        return target_gguf, as_gguf(draft, target_gguf, reporter)


def _best_draft(target: StrPath, reporter: Reporter) -> StrPath:
    """The first known one that fits `target`. Each is announced before it is downloaded."""
    gguf, note = find_gguf(target), reporter.note
    file = read_target(gguf, header_reader(gguf))
    for known in drafts_to_try(file):
        if known.id == file.path.as_posix():
            note("The draft is the model's own MTP head.")
            return gguf
        ref = ModelRef.parse(known.id)
        is_here = not ref or (cached_copy if ref.is_gguf else cached_snapshot)(ref)
        download = "" if is_here else " Downloading it from Hugging Face."
        note(printable(f"The draft is {known.id}, for {known.made_for} ({known.kind}).{download}"))
        try:
            if known.kind == "head":
                require_runnable(read_any_draft(known.id, header_reader(known.id)), file)
            return as_gguf(known.id, target, reporter)
        except HubError:
            raise
        except DFlashError as error:
            # A pruned or distilled model may keep the name of the one that a draft was made for.
            note(printable(f"It cannot be used: {error.cause}."))
    note("No draft is known to pay for this target, so guesses are copied from the text.")
    return NO_DRAFT


def as_gguf(
    name: StrPath, target: StrPath | None = None, reporter: Reporter = TO_THE_LOG
) -> StrPath:
    """A GGUF's name for a target or, with `target`, for its draft."""
    ref = ModelRef.parse(name)
    source, tag = (ref.untagged, ref.tag) if ref else (name, None)
    if names_gguf(source):
        return name
    type = (tag or DEFAULT_TYPE).lower()
    # An ordinary model is in the cache on its own, and a DFlash draft with its target.
    is_small = target is not None and not tag and has_runtime()
    types = {target: type, None: SMALL_MODEL_TYPE if is_small else type}
    entries = [cache_entry(source, kind, made_for) for made_for, kind in types.items()]
    is_gone = not (ref or os.path.lexists(user_path(name)))
    # The cache first, so that a second run asks nothing of the network.
    for entry in entries:
        if not is_gone and entry.is_sound():
            return entry.path
    with ExitStack() as stack:
        # A file of the usual type would serve as a small draft too.
        usual = [cache_entry(source, type, None)] if is_small else []
        for entry in (*entries, *usual):
            stack.enter_context(entry.offering_the_old_file())
        if is_gone:
            raise DFlashError(name, "no such file or folder", "Check the path.")
        if (gguf := gguf_or_checkpoint(name, target=target)) is not None:
            return gguf
        if type not in RECIPES:
            cause = f"that repository has no {tag} GGUF, and that is not a type that we convert to"
            raise DFlashError(name, cause, f"Choose a tag from {', '.join(RECIPES)}.")
        return _convert(source, types, target, reporter)


def _convert(
    source: StrPath, types: dict[StrPath | None, str], target: StrPath | None, reporter: Reporter
) -> Path:
    """`types` has the type for a draft of `target`, and under None that for an ordinary model."""
    # What the config alone rules out fails before anything is announced or downloaded.
    if checkpoint_role(source) != "draft":
        target = None
    elif target is None:
        cause = "this is a draft, which cannot run without a target"
        raise RoleError(source, cause, "Give the model that it was trained for as --target.")
    entry = cache_entry(source, types[target], target)
    conversion = Conversion(source, entry.target_path, [types[target]], for_own_use=True)
    reporter.note(printable(f"Converting {os.fspath(source)}, once, to {entry.path}"))
    try:
        entry.make(conversion, reporter.progress)
    except DFlashError as error:
        if isinstance(error, RoleError) or not _names_a_flag_of_convert(error.fix):
            raise
        names = {"source": os.fspath(source), "target": os.fspath(target or "")}
        command = fill_fix(
            "dflash-gguf convert {source}" + " --target {target}" * bool(target), names
        )
        raise DFlashError(
            error.subject, error.cause, f"Run `{command}` first. {error.fix}"
        ) from None
    return entry.path


def _names_a_flag_of_convert(fix: str) -> bool:
    """Any other advice would only lead to the same error there."""
    named = {flag.replace("-", "_") for flag in re.findall(r"--(?:no-)?([a-z-]+)", fix)}
    return bool(named & set(inspect.signature(convert_model).parameters) - {"target"})
