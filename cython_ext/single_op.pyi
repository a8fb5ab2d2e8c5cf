import numpy as np
from numpy.typing import NDArray

from .compute import Compute
from .tensors import Tensor

def multiply(
    compute: Compute, weights: Tensor, x: Tensor, experts: Tensor | None = None
) -> tuple[NDArray[np.float32], bool]: ...
def attend(
    compute: Compute,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> tuple[NDArray[np.float32], bool]: ...
def convolve(compute: Compute, x: Tensor, weights: Tensor) -> tuple[NDArray[np.float32], bool]: ...
def recur(
    compute: Compute,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    snapshots: int,
) -> tuple[NDArray[np.float32], bool]: ...
