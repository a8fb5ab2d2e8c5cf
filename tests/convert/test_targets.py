"""Converted targets, run in libllama beside what transformers loads from the same folder."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from llama_cpp import Llama
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import dflash_gguf as dg
from dflash_gguf.convert import convert_model
from dflash_gguf.formats.gguf.tokenizer_keys import tokenizer_entries
from dflash_gguf.formats.target.file import read_target
from support.causal_lms import write_causal_lm
from support.checkpoints import DROP, edit_config, edit_json, edit_tensors, raw, refused, stored
from support.sound import open_draft

EMBEDDING, HEAD, WEIGHTS = "model.embed_tokens.weight", "lm_head.weight", "model.safetensors"
ORIGINAL = "original_max_position_embeddings"
SCALED = {"rope_theta": 500.0, "factor": 8.0, ORIGINAL: 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
YARN = {"rope_type": "yarn", **SCALED}
MODELS = {
    "llama": ("Llama", {}),
    "llama, tied, biases": ("Llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "llama 3 rope": ("Llama", {"rope_parameters": LLAMA3}),
    "qwen3": ("Qwen3", {}),
    "qwen3, yarn": ("Qwen3", {"rope_parameters": YARN, "max_position_embeddings": 512}),
}
SLIDING = {"sliding_window": 8, "layer_types": DROP}
AS_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
# Edits to the config of a saved Qwen3.
CONFIGS = {
    "tied, with a head of its own": {"tie_word_embeddings": True},
    "known only by its type": {"architectures": DROP},
    "the defaults": dict.fromkeys(("rope_parameters", "rms_norm_eps", "hidden_act"), DROP),
    "swish": {"hidden_act": "swish"},
    "scaling under its old keys": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn over the whole context": {
        "rope_parameters": YARN | {ORIGINAL: DROP},
        "max_position_embeddings": 64,
    },
    "yarn's context at top level": {"rope_parameters": YARN, ORIGINAL: 512},
    "yarn's own factor": {"rope_parameters": YARN | {"attention_factor": 0.8}},
    "a window as wide as the context": {
        "use_sliding_window": True,
        "sliding_window": 32768,
        "max_window_layers": 0,
        "layer_types": DROP,
    },
    "a draft's keys mean nothing": {"use_swa": True, "swa_window_size": 4, "mlp_bias": True},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    write_causal_lm(folder, "Qwen3", "qwen2")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "tiny")


def assert_same_logits(folder, out):
    tokens = list(range(5, 45))
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    path = str(convert_model(folder, output=out, type="f32"))
    llama = Llama(path, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    llama.eval(tokens)
    np.testing.assert_allclose(llama.scores[: len(tokens)], expected, atol=0.02)


@pytest.mark.parametrize("name", MODELS)
def test_libllama_computes_what_transformers_does(tmp_path, out, name):
    family, config = MODELS[name]
    write_causal_lm(tmp_path, family, **config)
    assert_same_logits(tmp_path, out)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_means_what_it_does_to_transformers(folder, out, name):
    assert_same_logits(edit_config(folder, **CONFIGS[name]), out)


@pytest.mark.parametrize("tables", [[HEAD], [EMBEDDING], [HEAD, EMBEDDING]])
def test_a_tied_table_is_stored_once_under_either_name(folder, out, tables):
    def tie(tensors):
        table, _ = tensors.pop(EMBEDDING), tensors.pop(HEAD)
        return tensors | {name: table.copy() for name in tables}

    assert_same_logits(edit_tensors(edit_config(folder, tie_word_embeddings=True), tie), out)
    assert read_target(out).head == read_target(out).embedding


def test_a_draft_copies_the_head_that_a_tied_target_computes_with(folder, source, out):
    edit_config(folder, tie_word_embeddings=True)
    head = stored(convert_model(source, folder, out, type="f32", io="self-contained"))["head"]
    np.testing.assert_equal(head.array(), load_file(folder / WEIGHTS)[HEAD].numpy())


@pytest.mark.parametrize("layout", ["stale shards", "stray safetensors", "named in the config"])
def test_of_several_sets_of_weights_the_one_that_transformers_loads(folder, out, layout):
    tensors = {name: values.clone() for name, values in load_file(folder / WEIGHTS).items()}
    save_file({name: -values for name, values in tensors.items()}, folder / "old.safetensors")
    if layout == "stale shards":
        shards = dict.fromkeys(tensors, "old.safetensors")
        edit_json(folder / f"{WEIGHTS}.index.json", metadata={}, weight_map=shards)
    elif layout == "stray safetensors":
        torch.save(tensors, folder / "pytorch_model.bin")
        (folder / WEIGHTS).unlink()
    else:
        edit_config(folder, transformers_weights="old.safetensors")
    assert_same_logits(folder, out)


def test_a_checkpoint_serves_as_target_like_its_gguf(folder, source, tmp_path):
    gguf = convert_model(folder, output=tmp_path / "t.gguf")
    by_folder, by_gguf = (
        open_draft(convert_model(source, target, tmp_path / name, io="self-contained"))
        for target, name in ((folder, "a.gguf"), (gguf, "b.gguf"))
    )
    assert by_folder.spec == by_gguf.spec
    assert raw(stored(by_folder.path)) == raw(stored(by_gguf.path))
    assert tokenizer_entries(by_folder.header) == tokenizer_entries(by_gguf.header)
    fingerprint = by_folder.provenance.target_fingerprint
    assert read_target(gguf).differs_from(fingerprint, weights=True) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Gemma4ForCausalLM"]}, "Gemma4ForCausalLM.*convert_hf_to_gguf.py"),
        ({"hidden_act": "gelu"}, "activation other than SiLU"),
        ({"is_causal": False}, "bidirectional attention"),
        ({"attention_bias": True}, "attention biases"),
        ({"per_layer_config": {"0": {"head_dim": 16}}}, "settings for single layers"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'.*convert_hf_to_gguf.py"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial RoPE"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, "Move the keys"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding attention"),
        (SLIDING | {"use_sliding_window": True, "max_window_layers": 3}, "sliding attention"),
        (SLIDING | AS_LLAMA | {"use_sliding_window": DROP}, "sliding attention"),
        (AS_LLAMA | {"mlp_bias": True}, "MLP biases"),
        ({"quantization_config": {"quant_method": "awq"}}, r"pre-quantised checkpoints \(awq"),
    ],
)
def test_other_targets_are_refused_as_source_and_as_target(folder, source, out, changes, message):
    edit_config(folder, **changes)
    with refused(message):
        convert_model(folder, output=out)
    with refused(message):
        convert_model(source, folder, out)


def test_a_tensor_that_would_be_dropped_is_refused(folder, out):
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.bias": tensors[HEAD][:, 0].copy()})
    with refused("lm_head.bias is left over"):
        convert_model(folder, output=out)


def test_swapped_checkpoints_are_noticed(folder, source, out):
    with refused("swapped"):
        convert_model(folder, source, out)


def test_a_draft_under_its_targets_class_is_known_by_keys_or_tensors(source, target, out):
    edit_config(source, architectures=["Qwen3ForCausalLM"])
    with pytest.warns(dg.DFlashWarning, match="class Qwen3ForCausalLM is unknown"):
        by_keys = stored(convert_model(source, target, out))
        edit_config(source, dflash_config=DROP)
        flags = {"mask_token_id": 259, "target_layers": [0, 2]}
        assert raw(stored(convert_model(source, target, out.parent, **flags))) == raw(by_keys)


def test_a_target_is_not_blamed_on_a_swap_that_would_not_help(folder, target, out):
    with refused("not a DFlash draft. To convert it as a target"):
        convert_model(folder, target, out)


def test_every_end_token_of_the_generation_config_ends_an_answer(folder, out):
    def answer():
        convert_model(folder, output=out, force=True)
        return dg.Engine(out, threads=1).generate([5, 6], max_tokens=6)

    first = answer().tokens[0]
    others = [token for token in range(20, 25) if token != first]
    for place in range(4):
        listed = [1, *others[:place], first]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = answer()
        assert (result.finish_reason, result.text) == ("stop", "")
        assert ["only dflash-gguf" in str(w.message) for w in caught] == [True] * (place > 1)


@pytest.mark.parametrize("content", ["", '{"eos_token_id": "<|end|>"}'])
def test_end_tokens_that_cannot_be_read_stop_the_conversion(folder, out, content):
    (folder / "generation_config.json").write_text(content)
    with refused("generation_config.json"):
        convert_model(folder, output=out)


def test_the_generation_configs_sampling_and_suppressed_tokens_are_kept(folder, out):
    sampling = {"temperature": 0.5, "top_k": 20, "top_p": 0.75}
    banned = list(range(2, 500))
    edit_json(folder / "generation_config.json", **sampling, suppress_tokens=banned)
    assert read_target(convert_model(folder, output=out, type="f32")).sampling == sampling
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, do_sample=False)[0, 2:]
    with dg.Engine(out, threads=1) as engine:
        assert engine.generate([5, 6], max_tokens=4).tokens == expected.tolist()
