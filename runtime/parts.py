"""`Target` and `Drafter`: the two halves of an engine, for programs with a loop of their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..cython_ext.compute import Compute
from ..formats.errors import DFlashError, StrPath
from .checks import MAX_POSITION, check_whole, checked_list, checked_tokens, native_errors
from .devices import open_compute
from .draft_state import DraftState, Guesses
from .loading import load_draft, open_pair
from .options import DEFAULT_CONTEXT, MAX_WIDTH, Setup
from .prompts import tokenize
from .target_cache import TargetCache

State = TypeVar("State", TargetCache, DraftState)


class _Part(Generic[State]):
    """Native state behind a lock, until it is closed."""

    def __init__(self, path: StrPath, compute: Compute, state: State) -> None:
        self._path, self._lock = path, compute.lock
        self._state: State | None = state

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model."""
        with self._lock:
            self._state = None

    @contextmanager
    def _use(self) -> Iterator[State]:
        with self._lock, native_errors(self._path, "running it", "Try another file."):
            if self._state is None:
                raise DFlashError(self._path, "it has been closed", "Open it again.")
            try:
                yield self._state
            except DFlashError:
                raise
            except BaseException:
                # A step that was cut short leaves the cache out of step with its positions.
                self._state.wipe()
                raise


class Target(_Part[TargetCache]):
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
        kernels: str = "auto",
        cache_type: str = "f16",
        gpu_layers: int | None = None,
    ) -> None:
        setup = Setup(
            context, threads=threads, kernels=kernels, cache_type=cache_type, gpu_layers=gpu_layers
        )
        file, _ = open_pair(target, None)
        for layer in checked_list("capture", capture, "a list of layer ids"):
            check_whole("capture", layer, -1, file.layer_count)
        if len(set(capture)) < len(capture):
            raise DFlashError("capture", "it lists a layer twice", "List each layer once.")
        cache = TargetCache(file, setup, tuple(capture), 1)
        super().__init__(file.path, cache.compute, cache)

    def tokenize(self, text: str) -> list[int]:
        """The tokens of `text` as the start of a prompt, with no chat template."""
        with self._use() as cache:
            return tokenize(cache.model, cache.file, text)

    def feed(
        self, tokens: Sequence[int], outputs: int = 1
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Extend the text. Returns each token's features, and the last `outputs` tokens' logits."""
        with self._use() as cache:
            tokens = checked_tokens("tokens", tokens, cache.model.vocab_size)
            room = cache.size - len(cache.tokens)
            if not 0 < len(tokens) <= room:
                cause = f"{len(tokens)} came, and the context of {cache.size} has room for {room}"
                raise DFlashError("tokens", cause, "Give one or more that fit, or rewind first.")
            check_whole("outputs", outputs, 1, min(len(tokens), MAX_WIDTH))
            features = []
            # Counted from the end, so that the rows with logits share the last pass.
            for end in reversed(range(len(tokens), 0, -cache.chunk)):
                chunk = tokens[max(end - cache.chunk, 0) : end]
                cache.extend(chunk, min(outputs, len(chunk)))
                features.append(cache.context.features(range(len(chunk))))
            rows = range(len(chunk) - outputs, len(chunk))
            return np.concatenate(features), np.stack([cache.context.copy_logits(r) for r in rows])

    def rewind(self, length: int) -> None:
        """Keep the text's first `length` tokens. A recurrent target runs them again."""
        with self._use() as cache:
            check_whole("length", length, 0, len(cache.tokens))
            text = cache.tokens[:length]
            cache.rewind(length)
            cache.catch_up(text)


class Drafter(_Part[DraftState]):
    """A draft that guesses from features that you supply.

    Of `target` only the header, the embedding and the head are read.
    """

    def __init__(
        self,
        draft: StrPath,
        target: StrPath,
        *,
        draft_context: int = DEFAULT_CONTEXT,
        threads: int | None = None,
        kernels: str = "auto",
        cache_type: str = "f16",
        flash_attention: bool | None = None,
        gpu_layers: int | None = None,
    ) -> None:
        setup = Setup(
            None, draft_context, threads, kernels, cache_type, flash_attention, gpu_layers
        )
        target_file, file = open_pair(target, draft)
        if file is None:
            raise DFlashError("draft", "it is None", "Give a path.")
        compute = open_compute(setup)
        super().__init__(
            file.path, compute, load_draft(compute, file, target_file, None, setup, draft_context)
        )
        self._vocab_size = target_file.vocab_size
        self.block_size = file.spec.block_size
        self.target_layer_ids = file.spec.taps(target_file.layer_count)

    def append(self, features: ArrayLike, positions: Sequence[int]) -> None:
        """Add accepted rows at rising positions: `target_layer_ids` outputs, side by side."""
        with self._use() as state:
            count = len(checked_list("positions", positions, "a list of whole numbers"))
            shape = count, state.spec.feature_size
            try:
                rows = np.array(features, np.float32, order="C")
            except (TypeError, ValueError):
                raise DFlashError("features", "they are no matrix", f"Give {shape}.") from None
            if rows.shape != shape:
                raise DFlashError("features", f"their shape is {rows.shape}", f"Give {shape}.")
            least = state.end
            for position in positions:
                check_whole("position", position, least, MAX_POSITION)
                least = position + 1
            state.append(rows, [int(position) for position in positions])

    def rewind(self, position: int) -> int:
        """Drop the rows from `position` on, and return the position to append from.

        That is earlier than `position` if the window had moved past rows that it needs again.
        """
        with self._use() as state:
            check_whole("position", position, 0, MAX_POSITION)
            return state.rewind(position)

    def propose(
        self, anchor: int, *, position: int | None = None, width: int | None = None
    ) -> list[int]:
        """Guess the tokens after `anchor`, which is at `position` or just after the last row."""
        with self._use() as state:
            return [slot[0][0] for slot in self._guess(state, anchor, position, width)[0]]

    def logits(
        self, anchor: int, *, position: int | None = None, width: int | None = None
    ) -> NDArray[np.float32]:
        """Like `propose`, but a row of logits over the target's vocabulary for each guess."""
        with self._use() as state:
            return state.block(self._guess(state, anchor, position, width)[1]).logits()

    def _guess(
        self, state: DraftState, anchor: int, position: int | None, width: int | None
    ) -> tuple[Guesses, int]:
        position = state.end if position is None else position
        width = min(self.block_size, MAX_WIDTH) if width is None else width
        check_whole("anchor", anchor, 0, self._vocab_size - 1)
        check_whole("position", position, state.end, MAX_POSITION)
        check_whole("width", width, 2, MAX_WIDTH)
        if (guesses := state.propose(anchor, position, width)) is None:
            state.wipe()
            fix = "Its rows were dropped. Check the features, or use the f32 cache type."
            raise DFlashError(self._path, "its output is not finite", fix)
        return guesses, width
