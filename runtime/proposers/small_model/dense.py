"""A small model on our own pass, which has no graph to rebuild and few barriers."""

from collections.abc import Sequence

import numpy as np

from ....cython_ext import kernels, tensors
from ....cython_ext.compute import Compute
from ....cython_ext.decoder import Decoder
from ....cython_ext.kernels import HeadRows
from ....formats.gguf.tensor_types import BLOCKS
from ....formats.target.dense import DenseShape, dense_shape
from ....formats.target.file import TargetFile
from ...checks import native_errors
from ...options import EngineConfig
from ...target.model import MAX_ROWS, LanguageModel, LoadedModel, Segment, describe
from ...target.slot import Slot

_MAX_HEAD = 256


class DenseModel(LoadedModel):
    """libllama keeps only its tokenizer."""

    def __init__(
        self, compute: Compute, file: TargetFile, shape: DenseShape, config: EngineConfig, size: int
    ) -> None:
        super().__init__(compute, file, config, size)
        with native_errors(file.path, "loading it", "Download or convert it again."):
            files = {path: tensors.map_file(path) for path in file.paths}
            weights = {
                role: tensors.load(compute, info, whole_file=files[info.path])
                for role, info in shape.tensors.items()
            }
            pairs = np.arange(0, shape.head_size, 2) / shape.head_size
            frequencies = (shape.rope_theta**-pairs).astype(np.float32)
            if factors := weights.get("rope_factors"):
                frequencies /= np.frombuffer(factors.read(), np.float32)
            self.context = Decoder(compute, shape, weights, frequencies, size, config.slots)
        self.chunk = MAX_ROWS
        self.slots = [Slot(self.context, index) for index in range(config.slots)]

    def run(self, segments: Sequence[Segment], head: HeadRows | None = None) -> list[int]:
        """As `LanguageModel.run`."""
        described, starts = describe(segments)
        self.context.decode(described, head)
        return starts

    def wipe(self) -> None:
        """Empty every slot."""
        for slot in self.slots:
            slot.clear()


def load_small(
    compute: Compute, file: TargetFile, config: EngineConfig, size: int
) -> DenseModel | LanguageModel:
    """On our own pass where that can run it, and otherwise in libllama's graph."""
    shape = dense_shape(file)
    if shape and compute.kernels and config.cache_type == "f16" and _fits_our_pass(shape):
        return DenseModel(compute, file, shape, config, size)
    return LanguageModel(compute, file, config, size)


def _fits_our_pass(shape: DenseShape) -> bool:
    matrices = [tensor for tensor in shape.tensors.values() if len(tensor.shape) == 2]
    return (
        0 < shape.head_size <= _MAX_HEAD
        and all(size % 16 == 0 for size in (shape.hidden, shape.ffn, shape.head_size))
        and all(
            kernels.packs(m.type) and m.shape[1] % max(BLOCKS[m.type][0], 8) == 0 for m in matrices
        )
    )
