"""Advice for a model that was given in the wrong place, which holds only if following it works."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..formats.checkpoint.causal_lm import open_causal_lm
from ..formats.checkpoint.draft import read_config
from ..formats.checkpoint.schemas import draft_view, is_draft_config, refuse_unsupported
from ..formats.errors import CheckpointError, DFlashError, RoleError, StrPath
from ..formats.hub.model_ref import ModelRef
from ..formats.hub.remote import header_reader
from ..formats.hub.resolve import gguf_or_checkpoint, resolve_checkpoint
from .kinds import read_any_draft
from .kinds.base import Role


@contextmanager
def noticing_a_swap(draft: StrPath | None, target: StrPath | None) -> Iterator[None]:
    """Suggest a swap only if each file is what the other should be.

    Where a GGUF was needed and a checkpoint given, suggest `convert` only if that takes it.
    """
    try:
        yield
    except RoleError as error:
        if _role_of(draft) == "target" and _role_of(target) == "draft":
            fix = "Are the draft and the target swapped?"
            raise RoleError(error.subject, error.cause, fix) from None
        raise
    except CheckpointError as error:
        if gguf_or_checkpoint(error.subject) is not None:
            raise
        raise needs_converting(error.subject) from None


def needs_converting(name: StrPath) -> CheckpointError:
    """The error for a checkpoint that `convert` takes. For any other, raises what that would."""
    is_draft, ref = checkpoint_role(name) == "draft", ModelRef.parse(name)
    cause = f"this is a {'draft' if is_draft else 'model'}'s checkpoint, not a GGUF file"
    return CheckpointError.of(name, cause, ref.untagged if ref else None, draft=is_draft)


def checkpoint_role(name: StrPath) -> Role:
    """What `convert` makes of a checkpoint, going by its config. Raises what `convert` would."""
    location = resolve_checkpoint(name, weights=False)
    config = read_config(location)
    if is_draft_config(view := draft_view(config)):
        refuse_unsupported(view)
        return "draft"
    open_causal_lm(location, config)
    return "target"


def _role_of(name: StrPath | None) -> Role | None:
    """None for whatever could serve in neither role."""
    if name is None:
        return None
    try:
        if (gguf := gguf_or_checkpoint(name)) is None:
            return checkpoint_role(name)
        return read_any_draft(gguf, header_reader(gguf)).role
    except DFlashError:
        return None
