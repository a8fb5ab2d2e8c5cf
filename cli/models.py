"""What `--target` and `--draft` name, as GGUFs. A checkpoint is converted once, into the cache."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from ..convert.cached_checkpoint import cache_entry
from ..convert.conversion import Conversion
from ..convert.types import DEFAULT_TYPE, RECIPES
from ..formats.errors import DFlashError, RoleError, StrPath, printable
from ..formats.files import user_path
from ..formats.hub.model_ref import ModelRef
from ..formats.hub.resolve import gguf_or_checkpoint, names_gguf
from ..runtime.options import EngineArgs, EngineConfig
from ..validate.findings import fill_fix
from ..validate.swap import checkpoint_role, noticing_a_swap
from .options import Flags, setup_arguments
from .progress import progress_bar
from .terminal import note

if TYPE_CHECKING:
    from ..runtime.engine_core import EngineCore


def open_engine(flags: Flags) -> "EngineCore":
    """The engine that a command's flags ask for."""
    from ..runtime.engine_core import EngineCore

    # A wrong flag should cost no download.
    EngineConfig(**setup_arguments(flags))
    pair, template = gguf_pair(flags["target"], flags["draft"]), flags.get("chat_template_file")
    return EngineCore(EngineArgs(*pair, chat_template_file=template, **setup_arguments(flags)))


def gguf_pair(target: StrPath, draft: StrPath | None) -> tuple[StrPath, StrPath | None]:
    """Names that `Engine` takes."""
    with noticing_a_swap(draft, target):
        target_gguf = as_gguf(target)
        return target_gguf, None if draft is None else as_gguf(draft, target_gguf)


def as_gguf(name: StrPath, target: StrPath | None = None) -> StrPath:
    """A GGUF's name for a target or, with `target`, for its draft."""
    ref = ModelRef.parse(name)
    source, tag = (ref.untagged, ref.tag) if ref else (name, None)
    if names_gguf(source):
        return name
    type = (tag or DEFAULT_TYPE).lower()
    # A small model is in the cache on its own, and a DFlash draft with its target.
    entries = [cache_entry(source, type, made_for) for made_for in dict.fromkeys([None, target])]
    is_gone = not (ref or os.path.lexists(user_path(name)))
    # The cache first, so that a second run asks nothing of the network.
    for entry in entries:
        if not is_gone and entry.is_sound():
            return entry.path
    with ExitStack() as stack:
        for entry in entries:
            stack.enter_context(entry.offering_the_old_file())
        if is_gone:
            raise DFlashError(name, "no such file or folder", "Check the path.")
        if (gguf := gguf_or_checkpoint(name, draft=target is not None)) is not None:
            return gguf
        if type not in RECIPES:
            cause = f"that repository has no {tag} GGUF, and that is not a type that we convert to"
            raise DFlashError(name, cause, f"Choose a tag from {', '.join(RECIPES)}.")
        return _convert(source, type, target)


def _convert(source: StrPath, type: str, target: StrPath | None) -> Path:
    # What the config alone rules out fails before anything is announced or downloaded.
    if checkpoint_role(source) != "draft":
        target = None
    elif target is None:
        cause = "this is a draft, which cannot run without a target"
        raise RoleError(source, cause, "Give the model that it was trained for as --target.")
    entry = cache_entry(source, type, target)
    conversion = Conversion(source, entry.target_path, [type], for_own_use=True)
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
