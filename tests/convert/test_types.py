"""What each `--type` writes."""

import tracemalloc
from dataclasses import replace

import llama_cpp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from dflash_gguf.convert import convert_model
from dflash_gguf.convert.types import RECIPES
from dflash_gguf.formats.gguf.header import read_header
from dflash_gguf.formats.gguf.weights import Weight
from support.causal_lms import write_causal_lm
from support.checkpoints import edit_tensors, raw, refused, stored
from support.drafts import FEATURES, Case, draft_weights, write_checkpoint
from support.sound import open_draft

ERRORS = {"f32": 0, "f16": 4e-4, "bf16": 3e-3, "q8_0": 8e-3, "q6_k": 8e-3}
ERRORS |= {"q5_k_m": 0.05, "q4_k_m": 0.06, "q4_0": 0.11}


def with_ffn(size):
    plain = FEATURES["plain"]
    return Case(
        plain.config | {"intermediate_size": size}, replace(plain.spec, ffn_size=size), False
    )


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Deep enough for the mixes, with rows that K-quants hold and rows that they do not."""
    folder = tmp_path_factory.mktemp("deep")
    sizes = {"hidden_size": 256, "num_hidden_layers": 9, "num_attention_heads": 2}
    write_causal_lm(folder, "Qwen3", tie_word_embeddings=True, **sizes)
    return folder, convert_model(folder, output=folder / "f32.gguf", type="f32")


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "f32"])
def test_tensors_are_those_of_llama_cpps_quantiser(deep_model, out, name):
    folder, exact = deep_model
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = RECIPES[name].file_type, 1
    theirs = out.with_name("theirs.gguf")
    assert llama_cpp.llama_model_quantize(bytes(exact), bytes(theirs), params) == 0
    ours, expected = (
        raw({key: Weight.stored(info) for key, info in read_header(path).tensors.items()})
        for path in (convert_model(folder, output=out, type=name), theirs)
    )
    assert [key for key in expected if ours[key] != expected[key]] == []


@pytest.mark.parametrize("name", RECIPES)
def test_only_matrices_lose_precision(tmp_path, target, out, name):
    convert_model(write_checkpoint(tmp_path, "dflash2"), target, out, type=name)
    written = stored(out)
    for role, original in draft_weights(FEATURES["dflash2"].spec).items():
        error = np.linalg.norm(written[role].array() - original) / np.linalg.norm(original)
        assert error <= (ERRORS[name] if original.ndim == 2 else 0), role


@pytest.mark.parametrize(("ffn", "expected"), [(256, Type.Q4_K), (96, Type.Q5_0), (50, Type.F16)])
def test_a_width_that_the_type_cannot_hold_falls_back(tmp_path, target, out, ffn, expected):
    convert_model(write_checkpoint(tmp_path, with_ffn(ffn)), target, out, type="q4_k_m")
    assert stored(out)["layers.0.down"].type == expected


def test_small_pieces_give_the_same_file(tmp_path, target, out, monkeypatch):
    source = write_checkpoint(tmp_path, "laguna")
    whole = convert_model(source, target, out, dialect="ik").read_bytes()
    monkeypatch.setattr("dflash_gguf.formats.gguf.weights._PIECE_VALUES", 200)
    assert convert_model(source, target, out, dialect="ik", force=True).read_bytes() == whole


def test_memory_stays_below_the_largest_tensor(tmp_path, target, out, monkeypatch):
    source = write_checkpoint(tmp_path, with_ffn(1 << 15))
    monkeypatch.setattr("dflash_gguf.formats.gguf.weights._PIECE_VALUES", 1 << 13)
    tracemalloc.start()
    try:
        peaks = []

        def record(done, total):
            peaks.append(tracemalloc.get_traced_memory()[0])

        convert_model(source, target, out, type="f32", progress=record)
    finally:
        tracemalloc.stop()
    assert max(peaks) < open_draft(out).tensors["layers.0.up"].nbytes / 2


def spoil(source, name, value):
    def edit(tensors):
        tensors[name].flat[-1] = value
        return tensors

    return edit_tensors(source, edit)


@pytest.mark.parametrize("name", ["f32", "q8_0"])
@pytest.mark.parametrize(("tensor", "value"), [("fc.weight", np.nan), ("norm.weight", -np.inf)])
def test_non_finite_weights_are_an_error(source, target, out, name, tensor, value):
    with refused(f"{tensor} holds a NaN or an infinity"):
        convert_model(spoil(source, tensor, value), target, out, type=name)
    assert list(out.parent.iterdir()) == []


@pytest.mark.parametrize(("name", "value"), [("f16", 7e4), ("q4_0", 1e6)])
def test_overflow_is_an_error_that_bf16_avoids(source, target, out, name, value):
    with refused(f"fc.weight reaches .* overflows {name.upper()}. Use --type bf16"):
        convert_model(spoil(source, "fc.weight", value), target, out, type=name)
    fc = stored(convert_model(source, target, out, type="bf16"))["fc"].array()
    assert fc.max() == pytest.approx(value, rel=0.01)
