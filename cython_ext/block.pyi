import numpy as np
from numpy.typing import NDArray

from ..formats.draft.spec import DraftSpec
from .backbone import Backbone
from .compute import Compute
from .ring import Ring
from .tensors import Tensor

class BlockGraph(Backbone):
    def __init__(
        self,
        compute: Compute,
        spec: DraftSpec,
        tensors: dict[str, Tensor],
        rings: list[Ring],
        width: int,
        *,
        flash: bool,
        watch: bool = False,
        head_rows: int = 0,
        extra_rows: int = 0,
        rank_on_device: bool = False,
    ) -> None: ...
    def propose(
        self,
        anchors: list[int],
        positions: list[int],
        choices: int,
        extra: list[list[int]] | None = None,
    ) -> list[list[list[tuple[int, float]]] | None]: ...
    def logits(self) -> NDArray[np.float32]: ...
