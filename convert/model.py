"""`convert_model`: from a source and the options to a checked file."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path

from ..formats import limits
from ..formats.causal_lm import is_causal_lm, open_causal_lm
from ..formats.checkpoint import read_config
from ..formats.dialects import DIALECTS
from ..formats.errors import DFlashError, StrPath
from ..formats.files import user_path
from ..formats.hub import names_gguf, resolve_checkpoint
from ..formats.schemas import draft_view, schema_of
from ..formats.target_file import open_target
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
    _check_ids(mask_token_id, target_layers)
    location = None
    if not names_gguf(source):
        # The config alone first, so that a refusal costs no download.
        location = resolve_checkpoint(source, revision, weights=False)
        config = read_config(location)
        if is_causal_lm(config):
            for_drafts = (target, io, mask_token_id, target_layers)
            if dialect != DEFAULT_DIALECT or any(option is not None for option in for_drafts):
                fix = "Are the draft and the target swapped? A target takes no draft options."
                raise DFlashError(source, "this is a target model, not a DFlash draft", fix)
            model = open_causal_lm(resolve_checkpoint(source, revision), config)
            return _write(plan_target(model, type), output, force, progress, open_target)
        schema_of(draft_view(config))

    base = None if target is None else load_target(target)
    if location:
        location = resolve_checkpoint(source, revision)
        draft = from_checkpoint(location, base, mask_token_id, target_layers)
    else:
        draft = from_gguf(source, revision, base, mask_token_id, target_layers)
    draft = with_mask_embedding(fit(draft, base) if base else draft, base)
    draft = arrange_io(draft, base, dialect, io)
    plan = plan_draft(draft, base, DIALECTS[dialect], type)
    check_engine(draft, base, dialect, allow_unsupported)
    return _write(plan, output, force, progress, lambda path: check_written(path, base, dialect))


def _check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise DFlashError(flag, f"{value!r} is unknown", f"Choose from {', '.join(choices)}.")


def _check_ids(mask_token_id: int | None, layers: Sequence[int] | None) -> None:
    if mask_token_id is not None and not 0 <= mask_token_id <= limits.POSITIONS:
        raise DFlashError("--mask-token-id", f"{mask_token_id} is no token id", "Count from 0.")
    if layers is not None and not (layers and all(0 <= i < limits.LAYERS for i in layers)):
        cause = f"{list(layers)} is not a list of layers"
        raise DFlashError("--target-layers", cause, "List 0-based layer outputs, as in 1,9,17.")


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
