"""`Target` and `Drafter`: the two halves of an engine, for programs with a loop of their own."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .convert.named import gguf_pair
from .cython_ext.block import BlockGraph
from .cython_ext.compute import Compute
from .formats.errors import DFlashError, RoleError, StrPath
from .formats.hub.model_ref import NO_DRAFT
from .formats.target.file import TargetFile
from .runtime.checks import MAX_POSITION, check_whole, checked_list, checked_tokens, native_errors
from .runtime.guard import Guard
from .runtime.loading.devices import open_compute
from .runtime.loading.drafts import load_dflash
from .runtime.loading.load import load_alone, open_pair
from .runtime.loading.memory import draft_footprint
from .runtime.options import MAX_WIDTH, CacheType, EngineConfig, Kernels, check_path
from .runtime.proposers.dflash.model import DFlashModel
from .runtime.target.model import LanguageModel
from .runtime.text.prompts import tokenize
from .validate.kinds import DFlashDraft, Draft
from .validate.memory import DEFAULT_CONTEXT

State = TypeVar("State", LanguageModel, DFlashModel)
T = TypeVar("T")
Rows = NDArray[np.float32]


def _open(target: StrPath, draft: StrPath) -> tuple[TargetFile, Draft | None]:
    check_path("target", target)
    check_path("draft", draft)
    return open_pair(*gguf_pair(target, draft))


class _Part(Generic[State]):
    """A model with one text."""

    def __init__(self, model: State, paths: Sequence[Path], compute: Compute) -> None:
        self._path = paths[0]
        self._guard: Guard[State] = Guard(model, paths, compute)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model."""
        self._guard.close()

    def _use(self, work: Callable[[State], T]) -> T:
        def guarded(model: State) -> T:
            try:
                return work(model)
            except DFlashError:
                raise
            except BaseException:
                # A step that was cut short leaves the cache out of step with its positions.
                model.wipe()
                raise

        with native_errors(self._path, "running it", "Try another file."):
            return self._guard.run(guarded)


class Target(_Part[LanguageModel]):
    """A target GGUF that hands out the outputs of the layers in `capture`.

    -1 is the embedding, and one past the last layer is the final norm.
    """

    def __init__(
        self,
        target: StrPath,
        *,
        capture: Sequence[int] = (),
        context: int | None = None,
        threads: int | None = None,
        kernels: Kernels = "auto",
        cache_type: CacheType = "f16",
        gpu_layers: int | None = None,
    ) -> None:
        config = EngineConfig(
            context=context,
            threads=threads,
            kernels=kernels,
            cache_type=cache_type,
            gpu_layers=gpu_layers,
        )
        file, _ = _open(target, NO_DRAFT)
        for layer in checked_list("capture", capture, "a list of layer ids"):
            check_whole("capture", layer, -1, file.layer_count)
        if len(set(capture)) < len(capture):
            raise DFlashError("capture", "it lists a layer twice", "List each layer once.")
        model = load_alone(file, config, tuple(capture))
        super().__init__(model, file.paths, model.compute)

    def tokenize(self, text: str) -> list[int]:
        """The tokens of `text` as the start of a prompt, with no chat template."""
        return tokenize(self._guard.state, text)

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> tuple[Rows, Rows]:
        """Extend the text. Returns each token's features, and the last `outputs` tokens' logits."""

        def feed(model: LanguageModel) -> tuple[Rows, Rows]:
            checked = checked_tokens("tokens", tokens, model.weights.vocab_size)
            room = model.size - len(model.slots[0].tokens)
            if not 0 < len(checked) <= room:
                cause = f"{len(checked)} came, and the context of {model.size} has room for {room}"
                raise DFlashError("tokens", cause, "Give one or more that fit, or rewind first.")
            check_whole("outputs", outputs, 1, min(len(checked), MAX_WIDTH))
            passes = model.feed(model.slots[0], checked, outputs)
            features = [model.context.features(range(rows)) for rows in passes]
            last = range(len(features[-1]))[-outputs:]
            return np.concatenate(features), np.stack([model.context.copy_logits(r) for r in last])

        return self._use(feed)

    def rewind(self, length: int) -> None:
        """Keep the text's first `length` tokens. A recurrent target runs them again."""

        def rewind(model: LanguageModel) -> None:
            slot = model.slots[0]
            check_whole("length", length, 0, len(slot.tokens))
            text = slot.tokens.copy()
            slot.rewind(length)
            model.catch_up(slot, text, length)

        self._use(rewind)


class Drafter(_Part[DFlashModel]):
    """A DFlash draft that guesses from features that you supply.

    Of `target` only the header, the embedding and the head are read.
    """

    def __init__(
        self,
        draft: StrPath,
        target: StrPath,
        *,
        draft_context: int = DEFAULT_CONTEXT,
        threads: int | None = None,
        kernels: Kernels = "auto",
        cache_type: CacheType = "f16",
        flash_attention: bool | None = None,
        gpu_layers: int | None = None,
    ) -> None:
        config = EngineConfig(
            draft_context=draft_context,
            threads=threads,
            kernels=kernels,
            cache_type=cache_type,
            flash_attention=flash_attention,
            gpu_layers=gpu_layers,
        )
        target_file, opened = _open(target, draft)
        if opened is None:
            raise DFlashError("draft", f"{draft} leaves no draft", "Give a DFlash draft.")
        if not isinstance(opened, DFlashDraft):
            fix = "Run it with Target or Engine."
            raise RoleError(opened.file.path, "it is no DFlash draft", fix)
        file, size = opened.file, config.draft_context
        compute = open_compute(config, draft_footprint(opened, config, size))
        model = load_dflash(compute, file, target_file, None, config, size)
        super().__init__(model, [file.path, *target_file.paths], compute)
        self._vocab_size = target_file.vocab_size
        self.block_size = file.spec.block_size
        self.target_layer_ids = file.spec.taps(target_file.layer_count)

    def append(self, features: ArrayLike, positions: Sequence[int]) -> None:
        """Add accepted rows at rising positions: `target_layer_ids` outputs, side by side."""

        def append(model: DFlashModel) -> None:
            count = len(checked_list("positions", positions, "a list of whole numbers"))
            shape = count, model.spec.feature_size
            try:
                rows = np.array(features, np.float32, order="C")
            except (TypeError, ValueError):
                raise DFlashError("features", "they are no matrix", f"Give {shape}.") from None
            if rows.shape != shape:
                raise DFlashError("features", f"their shape is {rows.shape}", f"Give {shape}.")
            least = model.caches[0].end
            for position in positions:
                check_whole("position", position, least, MAX_POSITION)
                least = position + 1
            model.caches[0].append(rows, [int(position) for position in positions])

        self._use(append)

    def rewind(self, position: int) -> int:
        """Drop the rows from `position` on, and return the position to append from.

        That is earlier than `position` if the window had moved past rows that it needs again.
        """
        check_whole("position", position, 0, MAX_POSITION)
        return self._use(lambda model: model.caches[0].rewind(position))

    def propose(
        self, anchor: int, *, position: int | None = None, width: int | None = None
    ) -> list[int]:
        """Guess the tokens after `anchor`, which is at `position` or just after the last row."""
        return self._use(lambda model: self._guess(model, anchor, position, width)[1])

    def logits(self, anchor: int, *, position: int | None = None, width: int | None = None) -> Rows:
        """Like `propose`, but a row of logits over the target's vocabulary for each guess."""
        return self._use(lambda model: self._guess(model, anchor, position, width)[0].logits())

    def _guess(
        self, model: DFlashModel, anchor: int, position: int | None, width: int | None
    ) -> tuple[BlockGraph, list[int]]:
        end = model.caches[0].end
        position = end if position is None else position
        width = min(self.block_size, MAX_WIDTH) if width is None else width
        check_whole("anchor", anchor, 0, self._vocab_size - 1)
        check_whole("position", position, end, MAX_POSITION)
        check_whole("width", width, 2, MAX_WIDTH)
        graph = model.blocks(model.caches, width)
        (block,) = graph.propose([anchor], [position], 1)
        if block is None:
            model.wipe()
            fix = "Its rows were dropped. Check the features, or use the f32 cache type."
            raise DFlashError(self._path, "its output is not finite", fix)
        return graph, [choices[0][0] for choices in block]
