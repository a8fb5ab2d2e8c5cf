import numpy as np
from numpy.typing import NDArray

from .compute import Compute
from .tensors import Tensor

class Ring:
    window: int
    capacity: int
    keys: list[Tensor]
    values: list[Tensor]
    def __init__(
        self,
        compute: Compute,
        kind: int,
        layers: int,
        row_size: int,
        window: int,
        state_size: int,
    ) -> None: ...
    @property
    def end(self) -> int: ...
    def rewind(self, position: int, least: int | None = None) -> int: ...
    def copy_from(self, other: Ring) -> None: ...
    def save(self, start: int, end: int) -> NDArray[np.uint8] | None: ...
    def restore(self, start: int, end: int, rows: NDArray[np.uint8]) -> None: ...
    def wipe(self) -> None: ...
