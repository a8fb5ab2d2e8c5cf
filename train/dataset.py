"""The recording as batches. Only an index of it is in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .prompts import HELD_OUT
from .shards import Rows, read_index, read_rows

# Of a text. Rows are counted within its shard.
_FIELDS = ("shard", "number", "start", "answer", "end")
_TEXT = np.dtype([(name, np.int32) for name in _FIELDS])


@dataclass(frozen=True)
class Recording:
    """The texts of some shards."""

    shards: list[Path]
    texts: NDArray[np.void]

    @classmethod
    def of(cls, shards: list[Path]) -> "Recording":
        """It reads each shard's index."""
        indexes = [np.insert(read_index(path), 0, at, axis=1) for at, path in enumerate(shards)]
        texts = np.concatenate([np.empty((0, len(_FIELDS)), np.int32), *indexes])
        return cls(shards, texts.view(_TEXT).ravel())

    def split(self) -> tuple["Recording", "Recording"]:
        """The texts to train on, and those that are held out."""
        held = np.isin(self.texts["number"], HELD_OUT)
        return Recording(self.shards, self.texts[~held]), Recording(self.shards, self.texts[held])

    @property
    def tokens(self) -> int:
        """Those of the answers."""
        return int(np.sum(self.texts["end"] - self.texts["answer"]))

    def numbers_to_record(self) -> Iterator[int]:
        """Of the texts that an interruption cut off, only the held-out ones are asked again."""
        numbers = self.texts["number"]
        first = int(numbers.max(initial=-1)) + 1
        return chain((n for n in HELD_OUT if n < first and n not in numbers), count(first))

    def token_counts(self, vocab_size: int) -> NDArray[np.int64]:
        """How often each token stands in the shards."""
        counts = np.zeros(vocab_size, np.int64)
        for path in self.shards:
            tokens = read_rows(path, 0, None, ("tokens",))["tokens"]
            counts += np.bincount(tokens, minlength=vocab_size)
        return counts


@dataclass(frozen=True)
class Spans:
    """Runs of `anchors` neighbouring anchors, which share the `context` rows before them."""

    recording: Recording
    context: int
    anchors: int
    block_size: int

    def in_order(self, text: np.void) -> Iterator[tuple[np.void, int]]:
        """The spans of one text, each as that text and its first anchor's row."""
        return ((text, row) for row in range(text["answer"], text["end"] - 1, self.anchors))

    def shuffled(self, skip: int) -> Iterator[tuple[np.void, int]]:
        """Epoch after epoch, without the first `skip` spans. Each epoch covers every anchor."""
        texts = self.recording.texts
        spare = np.maximum(texts["end"] - 1 - texts["answer"] - self.anchors, 0)
        counts = 1 + -(-spare // self.anchors)
        ends = np.cumsum(counts)
        epoch, skip = divmod(skip, int(ends[-1]))
        while True:
            for span in np.random.default_rng(epoch).permutation(ends[-1])[skip:]:
                at = np.searchsorted(ends, span, "right")
                # Spans overlap a little, so that none runs past its answer.
                share = (ends[at] - 1 - span) / max(counts[at] - 1, 1)
                yield texts[at], texts[at]["answer"] + round(share * spare[at])
            epoch, skip = epoch + 1, 0

    def read(self, spans: list[tuple[np.void, int]]) -> Rows:
        """The spans' rows side by side, from `context` before the first anchor to the last guess.

        `present` says which of those rows the text has.
        """
        length = self.context + self.anchors + self.block_size - 1
        batch: Rows = {"present": np.zeros((len(spans), length), bool)}
        for at, (text, anchor) in enumerate(spans):
            first = anchor - self.context
            start, end = max(first, int(text["start"])), min(first + length, int(text["end"]))
            batch["present"][at, start - first : end - first] = True
            for name, rows in read_rows(self.recording.shards[text["shard"]], start, end).items():
                if name not in batch:
                    batch[name] = np.zeros((len(spans), length, *rows.shape[1:]), rows.dtype)
                batch[name][at, start - first : end - first] = rows
        return batch
