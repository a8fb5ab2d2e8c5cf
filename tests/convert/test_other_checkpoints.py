"""A checkpoint that is not converted is called what it is, by every command."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.commands import invoke

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
QWEN = {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5", "num_hidden_layers": 8}
# Name: its config, its tensors, and what it must be called.
HEADS = {
    "SpecForge's EAGLE-3": ({"architectures": ["LlamaForCausalLMEagle3"]}, [], "EAGLE"),
    "the authors' EAGLE-3": (LLAMA | {"draft_vocab_size": 32}, [], "EAGLE"),
    "speculators' EAGLE-3": ({"speculators_model_type": "eagle3"}, [], "EAGLE"),
    "EAGLE-1": (LLAMA, ["fc.weight", "layers.0.mlp.up_proj.weight"], "EAGLE"),
    "MTP by its type": ({"model_type": "qwen3_5_mtp"}, [], "MTP"),
    "MTP by its class": ({"architectures": ["DeepseekV3ForCausalLMNextN"]}, [], "MTP"),
    "MTP by its tensors": (QWEN, ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"], "MTP"),
    "an assistant": ({"architectures": ["Gemma4AssistantForCausalLM"]}, [], "Gemma assistant"),
    "Medusa": ({"medusa_num_heads": 2}, [], "Medusa"),
}


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.ones((2, 2), "f4") for name in tensors}, folder / "model.safetensors")
    return folder


def converting_commands(folder, target):
    return [
        ["convert", folder],
        ["convert", folder, "--target", target],
        ["validate", folder, "--target", target],
        ["run", "--target", folder, "Hi"],
        ["run", "--target", target, "--draft", folder, "Hi"],
    ]


def error_of(command):
    result = invoke(*command)
    assert result.exit_code == 2
    error = result.stderr.partition("error:")[2]
    assert not any(word in error for word in ("`dflash-gguf", "damaged", "Download"))
    return error


@pytest.mark.parametrize("name", HEADS)
def test_another_methods_head_is_named(tmp_path, target, name):
    config, tensors, called = HEADS[name]
    folder = write(tmp_path, config, tensors)
    for command in [["inspect", folder], *converting_commands(folder, target)]:
        error = error_of(command)
        assert called in error
        runs_as_gguf = any(kind in called for kind in ("EAGLE", "MTP", "assistant"))
        assert ("convert_hf_to_gguf.py" if runs_as_gguf else "with a small model") in error


@pytest.mark.parametrize("config", [QWEN, LLAMA | {"model_type": "granite"}])
def test_another_architecture_is_sent_to_llama_cpp(tmp_path, target, config):
    folder = write(tmp_path, config, ["model.layers.0.mlp.up_proj.weight", "mtp.fc.weight"])
    for command in converting_commands(folder, target):
        error = error_of(command)
        assert config["model_type"] in error
        assert "convert_hf_to_gguf.py" in error


def test_an_adapter_is_not_taken_for_its_base_model(tmp_path, target):
    (write(tmp_path, LLAMA, []) / "adapter_config.json").write_text("{}")
    for command in converting_commands(tmp_path, target):
        assert "merge_and_unload" in error_of(command)
