"""What the tests of native code share."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quantize

from dflash_gguf.cython_ext import kernels, tensors

needs_our_kernels = pytest.mark.skipif(
    kernels.instruction_sets() == ["generic"], reason="this CPU runs ggml's kernels by default"
)
every_set = pytest.mark.parametrize("isa", kernels.instruction_sets())


def upload(compute, values, kind=Type.F32):
    """An array as a ggml tensor of type `kind`."""
    data = values.astype(np.int32) if kind == Type.I32 else quantize(np.float32(values), kind)
    return tensors.weights(compute, kind, values.shape, np.ascontiguousarray(data).view(np.uint8))
