"""What the tests of native code share."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quantize

from dflash_gguf.cython_ext import kernels, tensors

needs_avx2 = pytest.mark.skipif(not kernels.cpu_supported(), reason="this CPU has no AVX2")


def upload(compute, values, kind=Type.F32):
    """An array as a ggml tensor of type `kind`."""
    data = values.astype(np.int32) if kind == Type.I32 else quantize(np.float32(values), kind)
    return tensors.weights(compute, kind, values.shape, np.ascontiguousarray(data).view(np.uint8))
