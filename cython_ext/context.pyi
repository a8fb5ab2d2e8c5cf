from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .model import Model
from .tensors import Tensor

class Context:
    model: Model
    snapshots: int
    causal: bool
    skips_padding: bool
    exact: bool
    def __init__(
        self,
        model: Model,
        *,
        size: int,
        batch_size: int,
        outputs: int,
        key_type: int,
        value_type: int,
        flash: bool | None,
        layers: Sequence[int],
        native_taps: bool,
        sequences: int,
        snapshots: int,
    ) -> None: ...
    def io_tensors(self) -> tuple[Tensor | None, Tensor | None]: ...
    def decode(self, tokens: list[int], start: int, outputs: int) -> None: ...
    def decode_tree(
        self, tokens: list[int], parents: list[int], start: int, padding: int = 0
    ) -> None: ...
    def copy_logits(self, row: int) -> NDArray[np.float32]: ...
    def missing_layers(self) -> list[int]: ...
    def features(self, rows: Sequence[int]) -> NDArray[np.float32]: ...
    def truncate(self, length: int) -> bool: ...
    def clear(self, zero: bool = False) -> None: ...
    def save(self, recurrent_only: bool) -> NDArray[np.uint8]: ...
    def restore(self, state: NDArray[np.uint8], recurrent_only: bool) -> None: ...
