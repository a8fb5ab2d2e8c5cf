"""A small model's own pass and its trimmed head give libllama's logits."""

import numpy as np
import pytest

from dflash_gguf.cython_ext.compute import Compute
from dflash_gguf.cython_ext.kernels import HeadRows
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.runtime.options import EngineConfig
from dflash_gguf.runtime.proposers.small_model.dense import DenseModel, load_small
from dflash_gguf.runtime.target.model import LanguageModel, Segment
from support.gguf_edit import Gguf
from support.native import every_set, needs_our_kernels
from support.scripts import some_tokens
from support.targets import F32, Q8_0, VOCAB

pytestmark = needs_our_kernels
SIZE = 200
CONFIG = EngineConfig(parallel=2)


def load(path, isa="generic", threads=1):
    return load_small(Compute(threads, isa), read_target(path), CONFIG, SIZE)


def oracle(path):
    return LanguageModel(Compute(1, None), read_target(path), CONFIG, SIZE)


def run(model, *texts, head=None, outputs=3):
    """The logits of the last rows of each slot's new tokens."""
    segments = [
        Segment(slot, text, outputs) for slot, text in zip(model.slots, texts, strict=False)
    ]
    rows = []
    for segment, start in zip(segments, model.run(segments, head), strict=True):
        segment.slot.append(segment.tokens)
        end = start + len(segment.tokens)
        rows += map(model.context.copy_logits, range(end - outputs, end))
    return np.array(rows)


def script(model):
    """Over a page's edge, back again, into a fork, and on to the last position."""
    first, second = model.slots
    logits = [run(model, some_tokens(70), some_tokens(5, 1))]
    first.rewind(62)
    logits.append(run(model, some_tokens(4, 2), some_tokens(3, 3)))
    second.fork(first, 65)
    logits.append(run(model, some_tokens(3, 4), some_tokens(SIZE - 65, 5)))
    return np.concatenate(logits)


@every_set
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {"tied": True, "vocab": VOCAB + 3}), ("qwen2", {}), ("qwen3", {})],
)
def test_its_logits_are_libllamas(architecture, options, threads, isa, pair):
    path = pair(architecture, **options)[0]
    model = load(path, isa, threads)
    assert isinstance(model, DenseModel)
    np.testing.assert_allclose(script(model), script(oracle(path)), atol=0.1)


def test_quantised_weights_and_rope_factors(pair, tmp_path):
    factors = np.linspace(1, 8, 16, dtype="f4")
    plain = pair(type=Q8_0)[0]
    path = Gguf.read(plain).tensor("rope_freqs.weight", factors).write(tmp_path / "scaled.gguf")
    model = load(path)
    assert isinstance(model, DenseModel)
    logits = script(model)
    assert np.abs(logits - script(oracle(path))).mean() < 0.05
    assert np.abs(logits - script(oracle(plain))).mean() > 0.2


@pytest.mark.parametrize(
    "edit",
    [
        lambda file: file.key(".rope.scaling.factor", 2.0),
        lambda file: file.tensor("blk.1.attn_output.bias", np.ones(64, "f4")),
    ],
    ids=["a key", "a tensor"],
)
def test_anything_unusual_is_left_to_libllama(edit, pair, tmp_path):
    assert isinstance(load(edit(Gguf.read(pair()[0])).write(tmp_path / "m.gguf")), LanguageModel)


@pytest.mark.parametrize("kind", [F32, Q8_0])
@pytest.mark.parametrize("architecture", ["llama", "gemma4"])
def test_a_trimmed_head_gives_the_same_bits_for_its_rows(architecture, kind, pair):
    extra, text = [VOCAB - 1, 300, 301, 64, 410], some_tokens(9)
    model = load(pair(architecture, type=kind)[0], threads=2)
    trimmed = run(model, text, head=HeadRows(64, extra))
    model.slots[0].clear()
    whole, listed = run(model, text), [*range(64), *extra]
    np.testing.assert_array_equal(trimmed[:, listed], whole[:, listed])
    assert (trimmed[:, 128:256] != whole[:, 128:256]).all()


def test_rows_outside_the_model_are_refused(pair):
    model = load(pair()[0])
    with pytest.raises(ValueError, match="do not fit"):
        run(model, some_tokens(SIZE + 1))
    with pytest.raises(IndexError, match="outside the vocabulary"):
        run(model, [VOCAB] * 3)
    with pytest.raises(IndexError, match="outside the head"):
        run(model, [1] * 3, head=HeadRows(16, [VOCAB]))
