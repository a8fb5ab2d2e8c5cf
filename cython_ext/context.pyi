from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .kernels import HeadRows
from .model import Model
from .tensors import Tensor

Scores = list[tuple[int, float]]

class Context:
    model: Model
    batch_size: int
    sequences: int
    snapshots: int
    causal: bool
    cell_bytes: int | None
    watches: bool
    exact: bool
    def __init__(
        self,
        model: Model,
        *,
        size: int,
        batch_size: int,
        outputs: int,
        cache_type: int,
        flash: bool | None,
        layers: Sequence[int],
        native_taps: bool,
        sequences: int,
        snapshots: int,
        watch: bool = False,
    ) -> None: ...
    def io_tensors(self) -> tuple[Tensor | None, Tensor | None]: ...
    def set_capture(self, on: bool) -> None: ...
    def decode(
        self, segments: list[tuple[int, list[int], int, int]], head: HeadRows | None = None
    ) -> None: ...
    def logprobs(self, row: int, token: int, count: int) -> Scores: ...
    def copy_logits(self, row: int) -> NDArray[np.float32]: ...
    def missing_layers(self) -> list[int]: ...
    def features(
        self, rows: Sequence[int], layers: Sequence[int] | None = None
    ) -> NDArray[np.float32]: ...
    def truncate(self, sequence: int, length: int) -> bool: ...
    def share(self, source: int, destination: int, start: int, end: int) -> None: ...
    def clear(self, zero: bool = False) -> None: ...
    def save_cells(self, sequence: int, start: int, end: int) -> NDArray[np.uint8] | None: ...
    def restore_cells(
        self, sequence: int, start: int, tokens: list[int], skip: int, cells: NDArray[np.uint8]
    ) -> None: ...
    def save_state(self, sequence: int, whole: bool = False) -> NDArray[np.uint8]: ...
    def restore_state(
        self, sequence: int, state: NDArray[np.uint8], whole: bool = False
    ) -> None: ...
