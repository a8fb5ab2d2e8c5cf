import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from dflash_gguf.cython_ext.quantize import recode

VALUES = np.random.default_rng(0).normal(size=(5, 256)).astype(np.float32)
ROWS = VALUES.view(np.uint8)


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q5_1], ids=str)
def test_both_directions_match_the_gguf_package(kind):
    packed = recode(ROWS, Type.F32, kind, 256, 10)
    assert packed.tobytes() == gguf.quantize(VALUES, kind).tobytes()
    unpacked = recode(packed, kind, Type.F32, 256, 10).view(np.float32)
    np.testing.assert_allclose(unpacked, gguf.dequantize(packed, kind), atol=1e-6)


def test_q8_0_rounds_as_ggml_does_at_and_beside_every_tie():
    ties = np.arange(-126.5, 127, dtype=np.float32)
    values = np.concatenate([ties, np.nextafter(ties, -200), np.nextafter(ties, 200)])
    blocks = np.zeros((len(values) + 1, 32), np.float32)
    blocks[1:, 0], blocks[1:, 1] = 127, values
    packed = recode(blocks.view(np.uint8), Type.F32, Type.Q8_0, 32, 200)
    np.testing.assert_equal(packed, gguf.quantize(blocks, Type.Q8_0))


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -11.0])
@pytest.mark.parametrize("kind", [Type.F32, Type.Q4_K], ids=str)
def test_one_value_out_of_range_is_found(bad, kind):
    values = VALUES.copy()
    values[3, 255] = bad
    with pytest.raises(OverflowError) as caught:
        recode(values.view(np.uint8), Type.F32, kind, 256, 10)
    np.testing.assert_equal(caught.value.args[0], abs(bad))


@pytest.mark.parametrize(
    ("source", "wanted", "width", "message"),
    [
        (Type.F32, Type.Q8_0, 224, "not a row"),
        (Type.F32, Type.Q4_K, 64, "cannot hold rows"),
        (Type.F32, Type.IQ2_XXS, 256, "importance matrix"),
        (Type.I32, Type.F32, 256, "does not hold weights"),
        (Type.F32, 4, 256, "does not hold weights"),
        (Type.F32, 9999, 256, "does not hold weights"),
    ],
)
def test_what_would_abort_ggml_raises(source, wanted, width, message):
    with pytest.raises(ValueError, match=message):
        recode(ROWS, source, wanted, width, 10)
