"""What `--target` and `--draft` name, as GGUFs. A checkpoint is converted once, into the cache."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from ..convert.cached_checkpoint import cache_entry
from ..convert.conversion import Conversion
from ..convert.types import DEFAULT_TYPE, RECIPES, SMALL_MODEL_TYPE
from ..formats.errors import DFlashError, RoleError, StrPath, printable
from ..formats.files import user_path
from ..formats.hub.client import HubError, cached_copy, cached_snapshot
from ..formats.hub.model_ref import ModelRef
from ..formats.hub.remote import header_reader
from ..formats.hub.resolve import find_gguf, gguf_or_checkpoint, names_gguf
from ..formats.install import has_runtime
from ..formats.target.file import read_target
from ..runtime.options import NO_DRAFT, EngineArgs
from ..validate import require_runnable
from ..validate.findings import fill_fix
from ..validate.kinds import read_any_draft
from ..validate.known_drafts import drafts_to_try
from ..validate.swap import checkpoint_role, noticing_a_swap
from .options import Flags, setup_arguments
from .progress import progress_bar
from .terminal import note

if TYPE_CHECKING:
    from ..runtime.engine_core import EngineCore


def open_engine(flags: Flags, roomy: bool = False) -> "EngineCore":
    """The engine that a command's flags ask for."""
    from ..runtime.engine_core import EngineCore

    names = "chat_template_file", "prompt_cache", "prompt_cache_size"
    options: Flags = setup_arguments(flags) | {name: flags.get(name) for name in names}
    # A wrong flag should cost no download.
    EngineArgs(flags["target"], **options)
    pair = gguf_pair(flags["target"], flags["draft"])
    engine = EngineCore(EngineArgs(*pair, **options), roomy)
    if pair[1] is None and engine.scheduler.draft and flags.get("width") != 1:
        note("The draft is the model's own MTP head. --draft none turns it off.")
    return engine


def gguf_pair(target: StrPath, draft: StrPath | None) -> tuple[StrPath, StrPath | None]:
    """Names that `Engine` takes."""
    with noticing_a_swap(draft, target):
        target_gguf = as_gguf(target)
        if draft == "auto":
            return target_gguf, _best_draft(target_gguf)
        if draft is None or draft == NO_DRAFT:
            return target_gguf, draft
        return target_gguf, as_gguf(draft, target_gguf)


def _best_draft(target: StrPath) -> StrPath:
    """The first known one that fits `target`. Each is announced before it is downloaded."""
    gguf = find_gguf(target)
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
            return as_gguf(known.id, target)
        except HubError:
            raise
        except DFlashError as error:
            # A pruned or distilled model may keep the name of the one that a draft was made for.
            note(printable(f"It cannot be used: {error.cause}."))
    note("No draft is known to pay for this target, so guesses are copied from the text.")
    return NO_DRAFT


def as_gguf(name: StrPath, target: StrPath | None = None) -> StrPath:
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
        return _convert(source, types, target)


def _convert(source: StrPath, types: dict[StrPath | None, str], target: StrPath | None) -> Path:
    """`types` has the type for a draft of `target`, and under None that for an ordinary model."""
    # What the config alone rules out fails before anything is announced or downloaded.
    if checkpoint_role(source) != "draft":
        target = None
    elif target is None:
        cause = "this is a draft, which cannot run without a target"
        raise RoleError(source, cause, "Give the model that it was trained for as --target.")
    entry = cache_entry(source, types[target], target)
    conversion = Conversion(source, entry.target_path, [types[target]], for_own_use=True)
    note(printable(f"Converting {os.fspath(source)}, once, to {entry.path}"))
    try:
        with progress_bar("Converting") as progress:
            entry.make(conversion, progress)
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
    from .convert import command

    flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    return not flags.isdisjoint(set(re.findall(r"--[a-z-]+", fix)) - {"--target"})
