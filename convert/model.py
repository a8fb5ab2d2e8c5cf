"""`convert_model`: from a source and the options to a checked file."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ..formats.causal_lm import open_causal_lm
from ..formats.checkpoint import holds_draft_tensors, read_config
from ..formats.dialects import DIALECTS
from ..formats.errors import DFlashError, RoleError, StrPath
from ..formats.files import user_path
from ..formats.hub import Location, names_gguf, resolve_checkpoint
from ..formats.overrides import Overrides
from ..formats.schemas import draft_view, is_draft_config, refuse_unsupported
from ..formats.swap import noticing_a_swap
from ..formats.target_file import read_target
from ..formats.writer import write_gguf
from .engine_limits import arrange_io, check_engine, check_written
from .output import check_output, staged
from .pairing import fit, with_mask_embedding
from .plan import Plan, plan_draft, plan_target
from .source import from_checkpoint, from_gguf
from .target import load_target
from .types import RECIPES

DEFAULT_DIALECT = "llama.cpp"
WRITABLE_DIALECTS = tuple(name for name, dialect in DIALECTS.items() if dialect.writable)
IO_MODES = ("shared", "self-contained")

Progress = Callable[[int, int], object]


def convert_model(
    source: StrPath,
    target: StrPath | None = None,
    output: StrPath | None = None,
    *,
    type: str | None = None,
    dialect: str = DEFAULT_DIALECT,
    io: str | None = None,
    revision: str | None = None,
    mask_token_id: int | None = None,
    target_layers: Sequence[int] | None = None,
    after_final_norm: bool | None = None,
    block_size: int | None = None,
    sample_from_anchor: bool | None = None,
    causal: str | None = None,
    rope_theta: float | None = None,
    rope_dims: int | None = None,
    rope_layout: str | None = None,
    embedding_scale: float | None = None,
    allow_unsupported: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Write a draft, or a Llama or Qwen3 target, as a GGUF, and return its path.

    `source` is a checkpoint folder, a Hugging Face id or a draft GGUF. `type` defaults to q8_0,
    but a GGUF keeps its weights as they are. The other options are those of `dflash-gguf convert`.
    `progress` is called with the bytes done and the total. Unusable input raises `DFlashError`;
    doubtful input, and an engine that would compute something else, warn with `DFlashWarning`.
    """
    type = type and type.lower()
    _check_choice("--type", type, RECIPES)
    _check_choice("--dialect", dialect, WRITABLE_DIALECTS)
    _check_choice("--io", io, IO_MODES)
    overrides = Overrides(
        mask_token_id=mask_token_id,
        target_layers=target_layers,
        after_final_norm=after_final_norm,
        block_size=block_size,
        sample_from_anchor=sample_from_anchor,
        causal=causal,
        rope_theta=rope_theta,
        rope_dims=rope_dims,
        rope_layout=rope_layout,
        embedding_scale=embedding_scale,
    ).checked()
    has_draft_options = bool(target or io or overrides.given()) or dialect != DEFAULT_DIALECT
    with noticing_a_swap(source, target):
        # The config alone first, so that a refusal costs no download.
        found = None if names_gguf(source) else resolve_checkpoint(source, revision, weights=False)
        if found and not _is_draft(found, has_draft_options):
            model = open_causal_lm(found, read_config(found))
            model = replace(model, location=resolve_checkpoint(source, revision))
            return _write(plan_target(model, type), output, force, progress, read_target)
        base = None if target is None else load_target(target)
        if found:
            draft = from_checkpoint(resolve_checkpoint(source, revision), base, overrides)
        else:
            draft = from_gguf(source, revision, base, overrides)
    draft = with_mask_embedding(fit(draft, base) if base else draft, base)
    draft = arrange_io(draft, base, dialect, io)
    plan = plan_draft(draft, base, DIALECTS[dialect], type)
    check_engine(draft, base, dialect, allow_unsupported)
    return _write(plan, output, force, progress, lambda path: check_written(path, base, dialect))


def _check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise DFlashError(flag, f"{value!r} is unknown", f"Choose from {', '.join(choices)}.")


def _is_draft(location: Location, has_draft_options: bool) -> bool:
    """Whether a checkpoint is a draft or a target. One that is neither, as given, is refused."""
    config = draft_view(read_config(location))
    if is_draft_config(config):
        refuse_unsupported(config)
        return True
    if not has_draft_options:
        return False
    # Only a local folder has its weights at hand.
    if location.revision is None and holds_draft_tensors(location):
        return True
    fix = "To convert it as a target, leave out the options for drafts."
    raise RoleError(location.folder, "this is a target model, not a DFlash draft", fix)


def _write(
    plan: Plan,
    output: StrPath | None,
    force: bool,
    progress: Progress | None,
    check: Callable[[Path], object],
) -> Path:
    from .encode import encode  # This loads ggml, which a refusal should not wait for.

    path = Path(plan.name) if output is None else user_path(output)
    if os.path.isdir(path) or os.fspath(output or "").endswith(os.sep):  # noqa: PTH112
        path /= plan.name
    check_output(path, plan.inputs, force)
    done, total = 0, sum(tensor.nbytes for tensor in plan.tensors)
    with staged(path, force) as (partial, file), closing(encode(plan.tensors)) as pieces:
        for size in write_gguf(file, plan.entries, plan.tensors, pieces):
            done += size
            if progress:
                progress(done, total)
        file.flush()
        try:
            check(partial)
        except DFlashError as error:
            cause = f"it was not written, as it would be unusable: {error.cause}"
            raise DFlashError(path, cause, "Check the source, the target and the flags.") from None
    return path
