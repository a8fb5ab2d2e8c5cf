import numpy as np
from numpy.typing import NDArray

from ..formats.draft.spec import DraftSpec
from .compute import Compute
from .graph import Graph
from .ring import Ring
from .tensors import Tensor

class DraftGraph(Graph): ...

class FeatureGraph(DraftGraph):
    def __init__(
        self, compute: Compute, spec: DraftSpec, tensors: dict[str, Tensor], ring: Ring, rows: int
    ) -> None: ...
    def append(self, features: NDArray[np.float32], positions: NDArray[np.int32]) -> None: ...
