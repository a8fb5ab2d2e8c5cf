from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ..formats.target.dense import DenseShape
from .compute import Compute
from .kernels import HeadRows
from .tensors import Tensor

class Decoder:
    def __init__(
        self,
        compute: Compute,
        shape: DenseShape,
        tensors: Mapping[str, Tensor],
        frequencies: NDArray[np.float32],
        size: int,
        sequences: int,
    ) -> None: ...
    def decode(
        self, segments: list[tuple[int, list[int], int, int]], head: HeadRows | None = None
    ) -> None: ...
    def copy_logits(self, row: int) -> NDArray[np.float32]: ...
    def truncate(self, sequence: int, length: int) -> bool: ...
    def share(self, source: int, destination: int, start: int, end: int) -> None: ...
