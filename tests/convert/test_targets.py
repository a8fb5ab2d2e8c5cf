"""Converted targets, run in libllama beside transformers and tokenizers."""

import json
import warnings

import numpy as np
import pytest
import torch
from llama_cpp import Llama
from tokenizers import Tokenizer

import dflash_gguf as dg
from dflash_gguf.convert import convert_model
from dflash_gguf.formats.draft_file import open_draft
from dflash_gguf.formats.target_file import read_target
from dflash_gguf.formats.tokenizer_keys import tokenizer_entries
from support.causal_lms import BYTE_LEVEL, TEMPLATE, TEXT, write_causal_lm
from support.checkpoints import DROP, changed, edit_config, raw, refused, stored

SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
MODELS = {
    "llama": ("Llama", {}),
    "llama, tied, biases": ("Llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "llama 3 rope": ("Llama", {"rope_parameters": LLAMA3}),
    "qwen3": ("Qwen3", {}),
    "qwen3, yarn": (
        "Qwen3",
        {"rope_parameters": {"rope_type": "yarn", **SCALED}, "max_position_embeddings": 512},
    ),
}


@pytest.fixture
def folder(tmp_path):
    write_causal_lm(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.mark.parametrize("name", MODELS)
def test_libllama_computes_what_transformers_does(tmp_path, out, name):
    family, config = MODELS[name]
    model = write_causal_lm(tmp_path, family, **config)
    tokens = list(range(5, 45))
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    path = str(convert_model(tmp_path, output=out, type="f32"))
    llama = Llama(path, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    llama.eval(tokens)
    np.testing.assert_allclose(llama.scores[: len(tokens)], expected, atol=0.02)


@pytest.mark.parametrize("kind", [*BYTE_LEVEL, "sentencepiece"])
def test_libllama_tokenizes_as_tokenizers_does(tmp_path, out, kind):
    write_causal_lm(tmp_path, tokenizer=kind)
    llama = Llama(str(convert_model(tmp_path, output=out)), vocab_only=True, verbose=False)
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    text = TEXT + "<|end|>"
    assert llama.tokenize(text.encode(), special=True) == reference.encode(text).ids
    assert (llama.token_bos(), llama.token_eos()) == (0, 1)
    assert llama.detokenize([reference.token_to_id("<think>"), 1]) == b"<think>"
    assert read_target(out).chat_template == TEMPLATE


def test_a_template_file_wins(folder, out):
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert read_target(convert_model(folder, output=out)).chat_template == "a\nb"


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
        ({"quantization_config": {"quant_method": "awq"}}, r"pre-quantised checkpoints \(awq"),
    ],
)
def test_other_targets_are_refused_as_source_and_as_target(folder, source, out, changes, message):
    edit_config(folder, **changes)
    with refused(message):
        convert_model(folder, output=out)
    with refused(message):
        convert_model(source, folder, out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tokenizer": {"pretokenizers": [{"type": "Whitespace"}]}}, "splitting text"),
        ({"model": {"type": "Unigram"}}, "Unigram tokenizers"),
        ({"model": {"merges": ["zz qq"]}}, "makes no token"),
        ({"model": {"vocab": {"far": 9999}}}, "outside the model's vocabulary"),
    ],
)
def test_a_tokenizer_that_libllama_would_get_wrong_is_refused(folder, out, changes, message):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(changed(json.loads(path.read_text()), **changes)))
    with refused(message):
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


def test_an_unreadable_generation_config_is_only_a_warning(folder, out):
    (folder / "generation_config.json").write_text("")
    with pytest.warns(dg.DFlashWarning, match="end tokens are left out"):
        assert convert_model(folder, output=out).exists()
