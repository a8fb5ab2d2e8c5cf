"""Opening a prompt cache, for just the models that are loaded."""

from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path

from ...formats.cache import status_of
from ...formats.errors import DFlashError, warn
from ...formats.files import user_path
from ...formats.target.file import TargetFile
from ...validate.kinds import Draft
from ..checks import RUNNING_FIX, native_errors
from ..core.prompt_cache.cache import Identity, PromptCache
from ..core.prompt_cache.folder import Folder
from ..core.scheduler import Scheduler
from ..mapped_file import MappedFile
from ..options import EngineArgs
from ..target.model import LanguageModel, Segment

_PROBE_ROWS = 4


class PromptCacheOpener:
    """It is made before the models load, so that a bad folder is refused at once."""

    def __init__(self, args: EngineArgs, target: TargetFile, draft: Draft | None) -> None:
        assert args.prompt_cache is not None
        self._folder = Folder(user_path(args.prompt_cache), int(args.prompt_cache_size * 2**30))
        self._cache_type = args.cache_type
        self._target_paths = [*target.paths, *([user_path(args.lora)] if args.lora else [])]
        self._draft_paths = list(draft.file.paths) if draft else []
        self._before = [_status(path) for path in self._target_paths + self._draft_paths]

    def open(self, scheduler: Scheduler, mapped: list[MappedFile]) -> PromptCache | None:
        """`mapped` are the files that the scheduler's models run from."""
        target = scheduler.target
        if target.context.cell_bytes is None or not target.context.causal:
            warn(f"{target.file.path}: its kind of cache cannot be kept on disk, so it is not")
            return None
        paths = self._target_paths + self._draft_paths
        digests = {file.path: file.digest for file in mapped}
        digests |= {path: MappedFile(path).digest for path in paths if path not in digests}
        for path, before in zip(paths, self._before, strict=True):
            # Or one model's cells would be stored under another's name.
            if _status(path) != before:
                raise DFlashError(path, "it changed while it was being loaded", "Load it again.")
        kernels = target.compute.kernels
        setup = f"{kernels.instruction_set if kernels else 'ggml'} {self._cache_type}".encode()
        identity = Identity(
            _digest([setup, _probe(target), *(digests[path] for path in self._target_paths)]),
            _digest(digests[path] for path in self._draft_paths),
        )
        return PromptCache(self._folder, identity, target, scheduler.draft)


def _probe(model: LanguageModel) -> bytes:
    """The bits of one short pass.

    They change with what no name tells: the device, ggml's instruction set, LongRoPE's factors,
    the cache's layout, or a release that rounds differently.
    """
    slot, tokens = model.slots[0], list(range(_PROBE_ROWS))
    with native_errors(model.file.path, "running it", RUNNING_FIX):
        model.run([Segment(slot, tokens)])
        logits, cells = model.context.copy_logits(len(tokens) - 1), slot.save_cells(0, len(tokens))
    model.context.clear()
    return logits.tobytes() + (b"" if cells is None else cells.tobytes())


def _digest(parts: Iterable[bytes]) -> bytes:
    return blake2b(b"".join(blake2b(part).digest() for part in parts), digest_size=20).digest()


def _status(path: Path) -> str | None:
    try:
        return status_of(path)
    except (OSError, ValueError):
        return None  # loading it says why
