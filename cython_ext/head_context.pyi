import numpy as np
from numpy.typing import NDArray

from ..formats.target.head import HeadKind
from .context import Context
from .kernels import HeadRows
from .model import Model

class HeadContext(Context):
    def __init__(
        self, model: Model, target: Context, kind: HeadKind, layer: int, sequences: int
    ) -> None: ...
    def read(
        self, sequence: int, tokens: list[int], start: int, states: NDArray[np.float32]
    ) -> None: ...
    def step(
        self,
        rows: list[tuple[int, int, int]],
        states: NDArray[np.float32],
        head: HeadRows | None = None,
    ) -> NDArray[np.float32]: ...
    def encode(self, features: NDArray[np.float32]) -> NDArray[np.float32]: ...
