"""`Conversion`: one source, planned as a file for each type and dialect, and then written."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

from ..formats.checkpoint.causal_lm import open_causal_lm, target_architecture
from ..formats.checkpoint.draft import holds_draft_tensors, read_config
from ..formats.checkpoint.overrides import Overrides
from ..formats.checkpoint.schemas import draft_view, is_draft_config, refuse_unsupported
from ..formats.draft.dialects import DIALECTS
from ..formats.errors import DFlashError, RoleError, StrPath
from ..formats.files import user_path
from ..formats.gguf.writer import write_gguf
from ..formats.hub.resolve import names_gguf, prefer_checkpoint, resolve_checkpoint
from ..formats.install import require_runtime
from ..formats.layout import Location
from ..validate.swap import noticing_a_swap
from . import numpy_quantize
from .engine_limits import arrange_io, check_engine
from .output import check_output, staged
from .pairing import fit, with_mask_embedding
from .plan import Plan, plan_draft, plan_target
from .source import from_checkpoint, from_gguf
from .target import load_target
from .types import RECIPES

DialectName = Literal["llama.cpp", "ik", "buun", "lucebox"]
IoChoice = Literal["shared", "self-contained"]
Progress = Callable[[int, int], object]

DEFAULT_DIALECT: DialectName = "llama.cpp"
WRITABLE_DIALECTS: tuple[str, ...] = get_args(DialectName)
IO_MODES: tuple[str, ...] = get_args(IoChoice)


@dataclass(frozen=True)
class Conversion:
    """The arguments of `dflash-gguf convert`. A type of None is the default for the source."""

    source: StrPath
    target: StrPath | None = None
    types: Sequence[str | None] = (None,)
    dialects: Sequence[str] = (DEFAULT_DIALECT,)
    io: str | None = None
    revision: str | None = None
    overrides: Overrides = field(default_factory=Overrides)
    allow_unsupported: bool = False
    allow_unknown_keys: bool = False
    # If only our runtime will load the file, what its dialect's engine makes of it is no matter.
    for_own_use: bool = False

    def plan(self) -> list[Plan]:
        """Every file, so that whatever can be refused is refused before the first is written."""
        self._check_options()
        revision, overrides = self.revision, self.overrides.checked()
        source = prefer_checkpoint(self.source, revision, draft=True)
        with noticing_a_swap(source, self.target):
            # The config alone first, so that a refusal costs no download.
            is_gguf = names_gguf(source)
            found = None if is_gguf else resolve_checkpoint(source, revision, weights=False)
            if found and not self._is_draft(found):
                model = open_causal_lm(found, read_config(found))
                model = replace(model, location=resolve_checkpoint(source, revision))
                return [plan_target(model, type) for type in self.types]
            base = None if self.target is None else load_target(self.target)
            if found:
                location = resolve_checkpoint(source, revision)
                draft = from_checkpoint(location, base, overrides, self.allow_unknown_keys)
            else:
                draft = from_gguf(source, revision, base, overrides)
        draft = with_mask_embedding(fit(draft, base) if base else draft, base)
        plans = []
        for dialect in self.dialects:
            arranged = arrange_io(draft, base, dialect, self.io)
            plans += [plan_draft(arranged, base, DIALECTS[dialect], type) for type in self.types]
            if not self.for_own_use:
                check_engine(arranged, base, dialect, self.allow_unsupported)
        return plans

    def _check_options(self) -> None:
        for type in self.types:
            _check_choice("--type", type, RECIPES)
            if type and type not in numpy_quantize.TYPES:
                require_runtime(f"--type {type}")
        for dialect in self.dialects:
            _check_choice("--dialect", dialect, WRITABLE_DIALECTS)
        _check_choice("--io", self.io, IO_MODES)

    def _is_draft(self, location: Location) -> bool:
        """Whether a checkpoint is a draft. A target with options for drafts is refused."""
        config = draft_view(read_config(location))
        if is_draft_config(config):
            refuse_unsupported(config)
            return True
        other_dialects = set(self.dialects) - {DEFAULT_DIALECT}
        if not (self.target or self.io or self.overrides.given() or other_dialects):
            return False
        # Only a local folder has its weights at hand.
        if location.revision is None and holds_draft_tensors(location):
            return True
        target_architecture(config)  # The advice below is of use only if it converts.
        fix = "To convert it as a target, leave out the options for drafts."
        raise RoleError(location.folder, "this is a target model, not a DFlash draft", fix)


def write_files(
    plans: Sequence[Plan], output: StrPath | None, force: bool, progress: Progress | None
) -> Iterator[Path]:
    """Write each plan, and yield its path. With several, `output` is a folder."""
    from .encode import encode  # This loads ggml, which a refusal should not wait for.

    paths = _paths(plans, output)
    for plan, path in zip(plans, paths, strict=True):
        check_output(path, plan.inputs, force)
    done, total = 0, sum(tensor.nbytes for plan in plans for tensor in plan.tensors)
    for plan, path in zip(plans, paths, strict=True):
        with (
            staged(path, force, _explained(plan.check, path), plan.inputs) as file,
            closing(encode(plan.tensors)) as pieces,
        ):
            for size in write_gguf(file, plan.entries, plan.tensors, pieces):
                done += size
                if progress:
                    progress(done, total)
        yield path


def _paths(plans: Sequence[Plan], output: StrPath | None) -> list[Path]:
    given = user_path(output or ".")
    if os.path.isdir(given) or os.fspath(output or "").endswith(("/", os.sep)):  # noqa: PTH112
        return [given / plan.name for plan in plans]
    if len(plans) == 1:
        return [given]
    if given.suffix.lower() == ".gguf":
        cause = f"it names one file, and there are {len(plans)} to write"
        raise DFlashError(given, cause, "Give --output a folder.")
    return [given / plan.name for plan in plans]


def _explained(check: Callable[[Path], object], path: Path) -> Callable[[Path], None]:
    """`check`, whose error is about `path` and not about the hidden file."""

    def run(partial: Path) -> None:
        try:
            check(partial)
        except DFlashError as error:
            cause = f"it was not written, as it would be unusable: {error.cause}"
            raise DFlashError(path, cause, "Check the source, the target and the flags.") from None

    return run


def _check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise DFlashError(flag, f"{value!r} is unknown", f"Choose from {', '.join(choices)}.")
