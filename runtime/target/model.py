"""A language model in libllama, with a slot for each text that it runs."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

from ...cython_ext.compute import Compute
from ...cython_ext.context import Context
from ...cython_ext.kernels import HeadRows
from ...cython_ext.model import Model
from ...formats.target.file import TargetFile
from ...formats.target.head import HeadFile
from ..checks import native_errors
from ..options import CACHE_TYPES, MAX_WIDTH, EngineConfig
from .slot import RecurrentSlot, Slot
from .trial_load import require_loadable

MAX_ROWS = 256


@dataclass(frozen=True)
class Segment:
    """One slot's rows in a pass. The last `outputs` of them get logits."""

    slot: Slot
    tokens: list[int]
    outputs: int = 1


class LoadedModel:
    """A model's weights and tokenizer in libllama, for texts of up to `size` tokens."""

    def __init__(
        self,
        compute: Compute,
        file: TargetFile,
        config: EngineConfig,
        size: int,
        layers: Sequence[int] = (),
        head: HeadFile | None = None,
    ) -> None:
        self.compute, self.file, self.size = compute, file, size
        require_loadable(file, layers, compute.threads, head)
        self.gpu_layers = -1 if config.gpu_layers is None else config.gpu_layers
        overrides, with_head = file.overrides_for(size), bool(head and head.inside)
        with native_errors(file.path, "loading it", "Download or convert it again."):
            self.weights = Model(
                compute, file.paths, self.gpu_layers, file.end_tokens, overrides, with_head
            )
        if file.adapter:
            with native_errors(file.adapter, "loading it", "Download or convert it again."):
                self.weights.adapt(file.adapter)
        # How many slots run at once, and the cells that all of them share.
        self.parallel, self.cells = config.parallel, config.parallel * size


class LanguageModel(LoadedModel):
    """A target, or a small model that drafts for one. It can capture the outputs of `layers`.

    Each slot holds `size` tokens. Verifying up to `rows` rows of one is quick to undo. If a
    `head` is to read those layers and lies inside the file, its weights are loaded too.
    """

    def __init__(
        self,
        compute: Compute,
        file: TargetFile,
        config: EngineConfig,
        size: int,
        layers: Sequence[int] = (),
        rows: int = 1,
        head: HeadFile | None = None,
    ) -> None:
        super().__init__(compute, file, config, size, layers, head)
        self.recurrent, count = self.weights.recurrent, config.slots
        pinned = self.weights.sliding and not self.recurrent and count > 1
        # The last layer is computed only for rows that have logits.
        reads_last_layer = max(layers, default=-1) >= file.layer_count - 1
        self._all_outputs = reads_last_layer or not file.selects_outputs
        # The most rows of a pass that have logits, and the most that read a prompt.
        self.max_outputs = MAX_WIDTH if self.parallel == 1 else MAX_ROWS
        self.chunk = MAX_WIDTH if self._all_outputs else MAX_ROWS
        kind, flash = _cache_format(config)
        sequences = 2 * count if pinned else count
        # libllama aborts unless every sequence could have an output.
        outputs = max(self.max_outputs, sequences)
        fix = "Try a smaller --context, or --cache-type f16."
        with native_errors(file.path, "setting up its cache", fix):
            self.context = Context(
                self.weights,
                size=max(self.cells, MAX_ROWS),
                # libllama aborts unless a pass may be longer than the snapshots reach.
                batch_size=max(self.chunk, outputs, rows + 1),
                outputs=outputs,
                cache_type=kind,
                flash=flash,
                layers=layers,
                native_taps=file.has_layer_taps,
                sequences=sequences,
                snapshots=rows - 1 if self.recurrent else 0,
            )
        self.slots = [
            RecurrentSlot(self.context, i, file.shares_cells)
            if self.recurrent
            else Slot(self.context, i, count + i if pinned else None)
            for i in range(count)
        ]

    def is_control(self, token: int) -> bool:
        """Whether `token` adds no text to an answer."""
        return self.weights.ends_text(token) or not self.weights.piece(token)

    def marks_message(self, token: int) -> bool:
        """Whether `token` is one of those with which a chat template opens and ends messages."""
        # libllama gives gpt-oss's their names as text.
        return self.is_control(token) or self.weights.piece(token) in (b"<|start|>", b"<|end|>")

    def run(self, segments: Sequence[Segment], head: HeadRows | None = None) -> list[int]:
        """One pass. Returns where each segment's rows start. Each slot must then be told what to
        `append` or `keep`."""
        described, starts = describe(segments, self._all_outputs)
        self.context.decode(described, head)
        return starts

    def time_one_row(self) -> float:
        """The seconds of a pass of one row. The slots must be empty."""
        started = time.perf_counter()
        self.run([Segment(self.slots[0], [0])])
        seconds = time.perf_counter() - started
        self.context.clear()
        return seconds

    def state_bytes(self) -> int:
        """The size of one saved recurrent state. The slots must be empty."""
        self.run([Segment(self.slots[0], [0])])
        size = self.context.save_state(0).nbytes
        self.context.clear()
        return size

    def feed(self, slot: Slot, tokens: list[int], outputs: int = 1) -> Iterator[int]:
        """Extend one text, and yield the rows of each pass. The last has logits for `outputs`."""
        # Counted from the end, so that the rows with logits share the last pass.
        for end in reversed(range(len(tokens), 0, -self.chunk)):
            chunk = tokens[max(end - self.chunk, 0) : end]
            self.run([Segment(slot, chunk, outputs if end == len(tokens) else 1)])
            slot.append(chunk)
            yield len(chunk)

    def catch_up(self, slot: Slot, text: list[int], length: int) -> None:
        """Run what the slot lacks of the first `length` tokens of `text`."""
        for _ in self.feed(slot, text[len(slot.tokens) : length]):
            pass

    def wipe(self) -> None:
        """Empty every slot, and zero the memory too: a masked NaN still poisons attention."""
        self.context.clear(zero=True)
        for slot in self.slots:
            slot.clear()


def describe(
    segments: Sequence[Segment], all_outputs: bool = False
) -> tuple[list[tuple[int, list[int], int, int]], list[int]]:
    """The segments as native code takes them, and where the rows of each start."""
    described, starts, rows = [], [], 0
    for segment in segments:
        slot, tokens = segment.slot, segment.tokens
        outputs = len(tokens) if all_outputs else segment.outputs
        described.append((slot.index, tokens, len(slot.tokens), outputs))
        starts.append(rows)
        rows += len(tokens)
    return described, starts


def _cache_format(config: EngineConfig) -> tuple[Type, bool | None]:
    """The type of the K/V cache, and whether to use flash attention."""
    kind, flash = CACHE_TYPES[config.cache_type], config.flash_attention
    if flash is None and kind == Type.F32:
        flash = False  # libllama's flash attention would narrow the cache to f16
    if flash is False and kind == Type.Q8_0:
        kind = Type.F16  # libllama cannot quantise values then, nor check that keys fit
    return kind, flash
