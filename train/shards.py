"""Recorded texts on disk. A shard is a safetensors file, with a row for each token of its texts.

| Tensor | Rows | Holds |
| `texts` | texts | its number, and its first row, its answer's first row and its end |
| `tokens` | tokens | the token |
| `features` | tokens | the captured layers' outputs, as the bits of bfloat16 |
| `choices`, `logprobs` | tokens | in an answer, what the target ranked highest for this place |
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..formats.errors import DFlashError

CHOICES = 8

Rows = dict[str, NDArray[Any]]

_HEADER_BYTES = 512
_ROW_TENSORS = ("tokens", "features", "choices", "logprobs")


@dataclass(frozen=True)
class Text:
    """An answer, after as much of its prompt as a draft can see."""

    number: int
    prompt_rows: int
    rows: Rows

    @property
    def answer_length(self) -> int:
        """In tokens."""
        return len(self.rows["tokens"]) - self.prompt_rows

    @property
    def nbytes(self) -> int:
        """The most that it adds to a shard."""
        return sum(values.nbytes for values in self.rows.values()) + _HEADER_BYTES


def row_bytes(feature_size: int) -> int:
    """What a token takes in a shard."""
    return 2 * feature_size + 6 * CHOICES + 4


def encode_shard(texts: list[Text]) -> bytes:
    """The file that holds `texts`."""
    index, start = [], 0
    for text in texts:
        end = start + len(text.rows["tokens"])
        index.append((text.number, start, start + text.prompt_rows, end))
        start = end
    rows = {name: np.concatenate([text.rows[name] for text in texts]) for name in _ROW_TENSORS}
    return save(rows | {"texts": np.array(index, np.int32)})


def read_index(path: Path) -> NDArray[np.int32]:
    """A shard's `texts`."""
    return _read(path, ("texts",), slice(None))["texts"]


def read_rows(
    path: Path, start: int, end: int | None, names: tuple[str, ...] = _ROW_TENSORS
) -> Rows:
    """The file is mapped only meanwhile, so memory does not grow with what has been read."""
    return _read(path, names, slice(start, end))


def _read(path: Path, names: tuple[str, ...], rows: slice) -> Rows:
    try:
        with safe_open(path, "numpy") as file:
            return {name: file.get_slice(name)[rows] for name in names}
    except (OSError, SafetensorError) as error:
        cause = f"this part of the recording cannot be read ({error})"
        raise DFlashError(path, cause, "Delete it, and run the same command again.") from None
