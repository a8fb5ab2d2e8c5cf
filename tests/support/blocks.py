"""Random blocks of every quantised type. Quantising takes long, and some types need statistics."""

import functools
import math

import numpy as np
from gguf import GGMLQuantizationType as Type

from dflash_gguf.cython_ext.quantize import recode
from dflash_gguf.formats.gguf.tensor_types import BLOCKS, NewerType

# Where a block keeps its f16 scales.
QUANTISED = {
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q4_K: (0, 2),
    Type.Q5_K: (0, 2),
    Type.Q6_K: (208,),
    Type.IQ4_XS: (0,),
    Type.Q4_0: (0,),
    Type.Q4_1: (0, 2),
    Type.Q5_0: (0,),
    Type.Q5_1: (0, 2),
    Type.Q8_0: (0,),
    Type.IQ4_NL: (0,),
    Type.MXFP4: (),
    Type.IQ1_S: (0,),
    Type.IQ1_M: (),
    Type.IQ2_XXS: (0,),
    Type.IQ2_XS: (0,),
    Type.IQ2_S: (0,),
    Type.IQ3_XXS: (0,),
    Type.IQ3_S: (0,),
    Type.TQ1_0: (52,),
    Type.TQ2_0: (64,),
    Type.Q1_0: (0,),
    NewerType.Q2_0: (0,),
    Type.NVFP4: (),
    NewerType.F8_E4M3: (),
}
WEIGHT_TYPES = [*QUANTISED, Type.F32, Type.F16, Type.BF16]


def set_scales(rng, kind, blocks, scale):
    """Give blocks of any bits finite scales of about `scale`."""
    shape = blocks.shape[:-1]
    for at in QUANTISED[kind]:
        blocks[..., at : at + 2] = _halves(rng, scale, shape).view(np.uint8)
    if kind == Type.IQ1_M:
        nibbles = _halves(rng, scale, shape).view(np.uint16) >> np.array([0, 4, 8, 12]) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    elif kind == Type.MXFP4:
        blocks[..., 0] = rng.integers(-2, 2, shape) + 127 + round(np.log2(scale))
    elif kind == Type.NVFP4:
        blocks[..., :4] = _eight_bit_floats(rng, scale, (*shape, 4))
    elif kind == NewerType.F8_E4M3:
        blocks[:] = blocks & 128 | _eight_bit_floats(rng, scale, blocks.shape)


def random_rows(rng, kind, shape, spread):
    """The bytes of a tensor whose values have a standard deviation near `spread`."""
    # A large tensor draws runs of blocks from a pool, which is many times quicker.
    run = math.gcd(shape[-1], 256)
    count = math.prod(shape) // run
    pool_shape = (min(count, 4096), run)
    if kind in QUANTISED:
        pool = _rows(rng, kind, pool_shape, spread / _unit_spread(kind))
    else:
        values = rng.normal(0, spread, pool_shape).astype(np.float32)
        pool = recode(values.view(np.uint8), Type.F32, kind, run, np.inf)
    return pool.take(rng.integers(len(pool), size=count), axis=0).reshape(*shape[:-1], -1)


def dequantised(kind, rows):
    """ggml's own reading of rows of blocks."""
    length, size = BLOCKS[kind]
    flat = np.ascontiguousarray(rows).reshape(-1, rows.shape[-1])
    values = recode(flat, kind, Type.F32, flat.shape[1] // size * length, np.inf)
    return values.view(np.float32).reshape(*rows.shape[:-1], -1)


def _rows(rng, kind, shape, scale):
    length, size = BLOCKS[kind]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // length, size), np.uint8)
    set_scales(rng, kind, blocks, scale)
    return blocks.reshape(*shape[:-1], -1)


@functools.cache
def _unit_spread(kind):
    return dequantised(kind, _rows(np.random.default_rng(0), kind, (64, 256), 1)).std()


def _halves(rng, scale, shape):
    return rng.normal(0, scale, (*shape, 1)).astype(np.float16)


def _eight_bit_floats(rng, scale, shape):
    return np.clip(rng.integers(-24, 8, shape) + round(8 * (np.log2(scale) + 7)), 0, 126)
