"""A draft's or a target's header as plain values, for `inspect`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ..formats.checkpoint.causal_lm import open_causal_lm
from ..formats.checkpoint.draft import read_config
from ..formats.checkpoint.schemas import draft_view, is_draft_config
from ..formats.draft.other_ggufs import OtherGguf
from ..formats.errors import DFlashError, StrPath
from ..formats.hub.remote import header_reader
from ..formats.hub.resolve import gguf_or_checkpoint, resolve_checkpoint
from ..formats.target.file import TargetFile
from .kinds import SmallModelDraft, read_any_draft
from .known_drafts import known_drafts
from .swap import needs_converting


def summarise(name: StrPath, describe_calls: Callable[[TargetFile], str | None]) -> dict[str, Any]:
    """What the header of `name` says. `role` tells which kind of file it is."""
    if (gguf := gguf_or_checkpoint(name)) is None:
        return _of_checkpoint(name)
    try:
        draft = read_any_draft(gguf, header_reader(gguf))
    except OtherGguf as other:
        return {"role": other.kind.role, "description": other.cause, "fix": other.fix}
    if isinstance(draft, SmallModelDraft):
        return draft.summary() | {"tool_calls": describe_calls(draft.file)}
    return draft.summary()


def _of_checkpoint(name: StrPath) -> dict[str, Any]:
    """Its name is enough to look its drafts up by. `refusal` is what `convert` has against it."""
    location = resolve_checkpoint(name, weights=False)
    config = read_config(location)
    if is_draft_config(draft_view(config)):
        raise needs_converting(name)
    refused = None
    try:
        open_causal_lm(location, config)
    except DFlashError as error:
        refused = f"{error.cause}. {error.fix}"
    known = [asdict(draft) for draft in known_drafts(location.name)]
    return {
        "role": "checkpoint",
        "name": location.name,
        "refusal": refused,
        "known_drafts": known,
        "auto_draft": next(iter(known), None),
    }
