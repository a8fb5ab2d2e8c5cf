"""Configs with the traits of the published ones, and the values that they must give."""

import math
from dataclasses import replace

import numpy as np
import pytest

from dflash_gguf.formats.checkpoint import open_checkpoint
from dflash_gguf.formats.errors import DFlashWarning
from dflash_gguf.formats.spec import Layer, Markov, Rope, Yarn
from support.checkpoints import DROP, changed, edit_config, edit_tensors, refused
from support.drafts import FEATURES, Case, draft_weights, write_checkpoint

pytestmark = pytest.mark.filterwarnings("error::dflash_gguf.formats.errors.DFlashWarning")

SLIDING, FULL = "sliding_attention", "full_attention"
NO_LIST = {"target_layer_ids": DROP}
BY_LAYER_TYPE = {FULL: {"rope_theta": 5e5}, SLIDING: {"rope_theta": 100}}

# Name: the case to start from, changes to its config, changes to its spec.
TRAITS = {
    "block size at top level": (
        "plain",
        {"dflash_config": {"block_size": DROP}, "block_size": 10},
        {"block_size": 10},
    ),
    "nested block size wins": ("plain", {"block_size": 10}, {}),
    "default block size": ("plain", {"dflash_config": {"block_size": DROP}}, {"block_size": 16}),
    "base only in rope_parameters": (
        "plain",
        {"rope_theta": DROP, "rope_parameters": {"rope_theta": 10_000_000, "rope_type": "default"}},
        {"rope": Rope(32, 1e7)},
    ),
    "yarn under its old key, with mscale": (
        "plain",
        {
            "rope_scaling": {
                "type": "yarn",
                "factor": 4,
                "original_max_position_embeddings": 512,
                "mscale": 0.7,
                "mscale_all_dim": 0.7,
            }
        },
        {"rope": Rope(32, 1000.0, 4.0, Yarn(512, 1.0))},
    ),
    "a rotation per layer type": (
        "sliding_and_full",
        {"rope_parameters": BY_LAYER_TYPE},
        {"rope": Rope(32, 5e5), "sliding_rope": Rope(32, 100.0)},
    ),
    "layers derived from the target's depth": (
        "plain",
        {"dflash_config": NO_LIST, "num_target_layers": 36},
        {"target_layer_ids": (1, 33)},
    ),
    "only a list of layer inputs": (
        "plain",
        {"dflash_config": NO_LIST, "eagle_aux_hidden_state_layer_ids": [2, 4]},
        {"target_layer_ids": (1, 3)},
    ),
    "sliding from max_window_layers": (
        "plain",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        {"layers": (Layer(), Layer(9, True))},
    ),
    "a window without its flag": ("plain", {"sliding_window": 9, "max_window_layers": 0}, {}),
    "mimo": (
        "sinks",
        {
            "partial_rotary_factor": 0.5,
            "v_head_dim": 32,
            "dflash_config": {
                "use_swa": True,
                "swa_window_size": 12,
                "backbone_rotary_base": 5_000_000,
                "attention_value_scale": 0.612,
            },
        },
        {
            "rope": Rope(16, 1000.0),
            "layers": (Layer(12, True),) * 2,
            "backbone_theta": 5e6,
            "value_scale": 0.612,
        },
    ),
    "use_swa yields to layer_types": (
        "plain",
        {"layer_types": [SLIDING, FULL], "dflash_config": {"use_swa": True, "swa_window_size": 12}},
        {"layers": (Layer(12, True), Layer())},
    ),
    "dspark export with flat keys": (
        "plain",
        {"architectures": ["Qwen3DSparkModel"], "markov_rank": 32, "dspark_bonus_anchor": True},
        {"markov": Markov(32)},
    ),
    "dspark without a head": (
        "plain",
        {"dflash_config": {"projector_type": "dspark"}},
        {"sample_from_anchor": True},
    ),
    "speculators, bidirectional window": (
        "reduced_vocabulary",
        {
            "sliding_window_non_causal": True,
            "transformer_layer_config": {
                "layer_types": [SLIDING, FULL],
                "use_sliding_window": True,
                "sliding_window": 5,
                "rope_parameters": {"rope_theta": DROP, "rope_type": DROP, **BY_LAYER_TYPE},
            },
        },
        {"layers": (Layer(5), Layer()), "rope": Rope(32, 100.0)},
    ),
    "speculators' dspark defaults": (
        "dspark_reduced",
        {"sample_from_anchor": DROP, "block_size": DROP},
        {"sample_from_anchor": True},
    ),
    "laguna's two lists": (
        "laguna",
        {"eagle_aux_hidden_state_layer_ids": [1, 3], "sliding_windows": [6, 6], "num_experts": 0},
        {},
    ),
    "muse assistant": (
        "plain",
        {
            "architectures": ["MuseGlimmerAssistantModel"],
            "sliding_window": 7,
            "rms_norm_eps": DROP,
            "dflash_config": DROP,
            **FEATURES["plain"].config["dflash_config"],
        },
        {"layers": (Layer(7),) * 2, "rms_eps": 1e-5},
    ),
}

REFUSALS = {
    "Domino": {"dflash_config": {"projector_type": "domino"}},
    "MLA": {"architectures": ["DeepseekDFlashDraftModel"], "kv_lora_rank": 16},
    "pre-quantised.*NVFP4": {"quantization_config": {"quant_algo": "NVFP4"}},
    "mixture-of-experts": {"num_experts": 4},
    "Gemma4DSparkModel": {"architectures": ["Gemma4DSparkModel"]},
    "longrope": {"rope_scaling": {"rope_type": "longrope"}},
    "hidden_act 'relu'": {"hidden_act": "relu"},
    "linear_attention": {"layer_types": [FULL, "linear_attention"]},
    "rope_theta is missing": {"rope_theta": DROP},
    "--mask-token-id": {"dflash_config": {"mask_token_id": DROP}},
    "--target-layers": {"dflash_config": NO_LIST, "num_target_layers": DROP},
    "name different layers": {"aux_hidden_state_layer_ids": [1, 2]},
    "mask_token_id is 512": {"dflash_config": {"mask_token_id": 512}},
    "hidden_size is '64'": {"hidden_size": "64"},
    "rms_norm_eps is nan": {"rms_norm_eps": math.nan},
    "attention_bias is 'false'": {"attention_bias": "false"},
    "num_hidden_layers .* from 1 to 512": {"num_hidden_layers": 10**9},
    "layer_types lists 1 layers": {"layer_types": [FULL]},
    "cannot share 3 KV heads": {"num_key_value_heads": 3},
    r"layers.2.input_layernorm.weight is missing, and 10 more": {"num_hidden_layers": 3},
    r"layers.1.\S+ is left over": {"num_hidden_layers": 1},
    r"fc.weight has shape \[64, 128\], not \[64, 64\]": {
        "dflash_config": {"target_layer_ids": [1]}
    },
}


@pytest.mark.parametrize("name", FEATURES)
def test_each_feature_reads_as_its_spec_and_weights(tmp_path, name):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, name))
    assert checkpoint.spec == FEATURES[name].spec
    read = {role: weight.array() for role, weight in checkpoint.weights.items()}
    np.testing.assert_equal(read, draft_weights(checkpoint.spec))


@pytest.mark.parametrize("trait", TRAITS)
def test_published_traits(tmp_path, trait):
    start, config, spec = TRAITS[trait]
    base = FEATURES[start]
    case = Case(changed(base.config, **config), replace(base.spec, **spec), False)
    assert open_checkpoint(write_checkpoint(tmp_path, case)).spec == case.spec


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_their_cause(tmp_path, message):
    with refused(message):
        open_checkpoint(edit_config(write_checkpoint(tmp_path), **REFUSALS[message]))


def test_flags_stand_in_for_a_missing_dflash_config(tmp_path):
    edit_config(write_checkpoint(tmp_path), dflash_config=DROP, num_target_layers=DROP)
    spec = open_checkpoint(tmp_path, mask_token_id=0, target_layers=[3, 1]).spec
    assert (spec.mask_token_id, spec.target_layer_ids) == (0, (3, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dflash_config": {"residual_gain": 2}}, "unknown keys were ignored: residual_gain$"),
        ({"layer_types": [SLIDING, FULL], "sliding_window": 4}, "sliding layers get no window"),
    ],
)
def test_doubtful_configs_warn(tmp_path, changes, message):
    with pytest.warns(DFlashWarning, match=message):
        open_checkpoint(edit_config(write_checkpoint(tmp_path), **changes))


@pytest.mark.parametrize("offset", [-1, 512, 2**62])
def test_d2t_must_stay_in_the_vocabulary(tmp_path, offset):
    write_checkpoint(tmp_path, "reduced_vocabulary")
    edit_tensors(tmp_path, lambda t: t | {"d2t": np.full(160, offset)})
    with refused("d2t does not map to distinct ids below 512"):
        open_checkpoint(tmp_path)


def test_an_identity_d2t_is_no_reduced_vocabulary(tmp_path):
    write_checkpoint(tmp_path, "sample_from_anchor")
    edit_tensors(tmp_path, lambda t: t | {"d2t": np.zeros(512, np.int64)})
    assert open_checkpoint(tmp_path).spec == FEATURES["sample_from_anchor"].spec


def test_has_embed_tokens_false_drops_the_table(tmp_path):
    edit_config(write_checkpoint(tmp_path, "own_embedding"), has_embed_tokens=False)
    assert open_checkpoint(tmp_path).spec == FEATURES["plain"].spec


def test_interleaved_rope_puts_the_even_rotated_values_first(tmp_path):
    write_checkpoint(tmp_path, "biases")
    edit_config(tmp_path, rope_is_neox_style=False, partial_rotary_factor=0.25)
    checkpoint = open_checkpoint(tmp_path)
    order = [0, 2, 4, 6, 1, 3, 5, 7, *range(8, 32)]
    for role, original in draft_weights(checkpoint.spec).items():
        expected = original
        if role.rpartition(".")[2] in ("q", "k", "q_bias", "k_bias", "q_norm", "k_norm"):
            expected = original.reshape(-1, 32, *original.shape[1:])[:, order].reshape(
                original.shape
            )
        np.testing.assert_equal(checkpoint.weights[role].array(), expected, role)
