"""Configs with the traits of the published ones, and the values that they must give."""

import math
import re
from dataclasses import replace
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest

from dflash_gguf.formats.checkpoint.draft import open_checkpoint
from dflash_gguf.formats.checkpoint.overrides import Overrides
from dflash_gguf.formats.draft.spec import Layer, Markov, Rope, Selector, Yarn
from dflash_gguf.formats.errors import DFlashWarning
from support.checkpoints import DROP, changed, edit_config, edit_tensors, refused
from support.drafts import FEATURES, Case, draft_weights, write_checkpoint

pytestmark = pytest.mark.filterwarnings("error::dflash_gguf.formats.errors.DFlashWarning")

SLIDING, FULL = "sliding_attention", "full_attention"
NO_LIST = {"target_layer_ids": DROP}
BY_LAYER_TYPE = {FULL: {"rope_theta": 5e5}, SLIDING: {"rope_theta": 100}}

WINDOWED = {"layer_types": [SLIDING] * 2, "sliding_window": 5, "use_sliding_window": True}
COPIED = {
    "final_logit_softcapping": 30,
    "logit_scale": 0.1,
    "no_rope_layers": [1, 1],
    "is_causal": True,
}
FLAT = FEATURES["plain"].config["dflash_config"]
DEEPSPEC = {
    **FLAT,
    "architectures": ["Qwen3DSparkModel"],
    "dflash_config": DROP,
    "num_anchors": 512,
    "markov_rank": 0,
}
PLAIN = FEATURES["plain"].config
QWEN3_VL = dict.fromkeys(PLAIN, DROP) | {
    "architectures": ["Qwen3VLForConditionalGenerationDFlash"],
    "model_type": "qwen3_vl_dflash",
    "vision_config": {"hidden_size": 32},
    "text_config": changed(
        PLAIN,
        dflash_config=DROP,
        num_hidden_layers=4,
        layer_types=[FULL] * 4,
        rope_scaling={"rope_type": "default", "mrope_section": [6, 5, 5]},
    ),
    "dflash_config": {
        "model_type": "dflash",
        "num_hidden_layers": 2,
        "num_target_feature_layers": 2,
        "markov_rank": 32,
        "enable_confidence_head": True,
    },
}


def proposing(guesses):
    return {
        "proposal_methods": [{"speculative_tokens": guesses}],
        "verifier": {"name_or_path": "a/b"},
    }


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
            "rope_theta": 5_000_000,
            "dflash_config": {
                "use_swa": True,
                "swa_window_size": 12,
                "backbone_rotary_base": 5_000_000,
                "attention_value_scale": 0.612,
            },
        },
        {
            "rope": Rope(16, 5e6),
            "layers": (Layer(12),) * 2,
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
        {"markov": Markov(32, "vanilla", "none")},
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
    "speculators' dspark before it had the anchor's key": (
        "dspark_reduced",
        {"sample_from_anchor": DROP, "block_size": DROP, "speculators_config": proposing(7)},
        {},
    ),
    "the same, with a guess for every slot": (
        "dspark_reduced",
        {"sample_from_anchor": DROP, "speculators_config": proposing(8)},
        {"sample_from_anchor": True},
    ),
    "speculators rotates whole heads": (
        "reduced_vocabulary",
        {"transformer_layer_config": {"rope_parameters": {"partial_rotary_factor": 0.25}}},
        {},
    ),
    "speculators ignores what it copies": (
        "reduced_vocabulary",
        {"transformer_layer_config": COPIED},
        {},
    ),
    "TorchSpec without RoPE": (
        "capture_norms",
        {"partial_rotary_factor": 0},
        {"unrotated_layers": (0, 1)},
    ),
    "speculators on Llama's config class": (
        "reduced_vocabulary",
        {
            "transformer_layer_config": {
                "model_type": "llama",
                "head_dim": DROP,
                "mlp_bias": False,
                "pretraining_tp": 1,
                "layer_types": [SLIDING, FULL],
                "sliding_window": 5,
            }
        },
        {"layers": (Layer(5, True), Layer()), "head_size": 16, "rope": Rope(16, 1000.0)},
    ),
    "speculators' sliding layers that never had a window": (
        "reduced_vocabulary",
        {"transformer_layer_config": {"layer_types": [SLIDING] * 2, "sliding_window": None}},
        {},
    ),
    "speculators' dflash2 is bidirectional by default": (
        "reduced_vocabulary",
        {
            "architectures": ["DFlash2DraftModel"],
            "speculators_model_type": "dflash2",
            "selector_rank": 32,
            "transformer_layer_config": WINDOWED,
        },
        {"selector": Selector(2, 16, 32, 16), "layers": (Layer(5),) * 2},
    ),
    "Model-Optimizer's window on layers listed as full": (
        "plain",
        {
            "layer_types": [FULL] * 2,
            "dflash_config": {"use_swa": True, "swa_window_size": 12},
        },
        {"layers": (Layer(12),) * 2},
    ),
    "Model-Optimizer's dflash2": ("dflash2", {"dflash_config": {"projector_type": "dflash2"}}, {}),
    "Model-Optimizer's dspark": (
        "dspark_confidence",
        {
            "architectures": ["DFlashDraftModel"],
            "dflash_config": {
                "enable_confidence_head": DROP,
                "use_confidence_head": True,
                "shift_label": False,
                "markov_head_type": "Vanilla",
            },
        },
        {},
    ),
    "NeMo's JetSpec": (
        "plain",
        {
            "architectures": ["Qwen3DFlashDraftModel"],
            "is_causal": False,
            "partial_rotary_factor": 0.25,
            "dflash_config": {"causal": True},
        },
        {"layers": (Layer(causal=True),) * 2},
    ),
    "JetSpec's own": (
        "plain",
        {"is_causal": False, "dflash_config": {"causal_head": True}},
        {"layers": (Layer(causal=True),) * 2},
    ),
    "Nemotron's flat keys": (
        "plain",
        {"dflash_query_causal": True, "has_lm_head": False, "pard_token": 259, "num_aux_layers": 2},
        {"layers": (Layer(causal=True),) * 2},
    ),
    "an unknown depth of the target": ("lilicorr", {"num_target_layers": 0}, {}),
    "a table with a model type of its own": (
        "sliding_and_full",
        {"dflash_config": {"model_type": "dflash"}},
        {},
    ),
    "a table's keys that are switched off": (
        "plain",
        {"dflash_config": {"use_swa": False, "swa_window_size": 4, "shift_label": False}},
        {},
    ),
    "old scaling beside new parameters": (
        "plain",
        {
            "rope_parameters": {"rope_type": "default"},
            "rope_scaling": {"type": "linear", "factor": 2},
        },
        {"rope": Rope(32, 1000.0, 2.0)},
    ),
    "Qwen3-VL's DSpark": (
        "plain",
        QWEN3_VL,
        {"markov": Markov(32, "vanilla", "none"), "sample_from_anchor": True},
    ),
    "Qwen3-VL's window": (
        "plain",
        changed(
            QWEN3_VL,
            dflash_config={"markov_rank": 0, "layer_types": [SLIDING, FULL], "sliding_window": 5},
        ),
        {"layers": (Layer(5), Layer())},
    ),
    "DeepSpec's dflash, with what it copies from a target": (
        "plain",
        {
            **DEEPSPEC,
            **WINDOWED,
            "target_layer_ids": [-1, 2],
            **COPIED,
            "kv_lora_rank": 512,
            "num_experts": 128,
            "partial_rotary_factor": 0.25,
            "quantization_config": {"quant_method": "fp8"},
        },
        {"sample_from_anchor": True, "target_layer_ids": (-1, 2)},
    ),
    "Gemma 4 as newer transformers saves it": (
        "gemma4",
        {
            "global_head_dim": DROP,
            "num_global_key_value_heads": DROP,
            "per_layer_config": {i: {"head_dim": 32, "num_key_value_heads": 2} for i in "01"},
            "rope_parameters": {"rope_type": "default"},
            "use_double_wide_mlp": False,
        },
        {},
    ),
    "SpecForge's spec_config": (
        "dspark",
        {
            "dflash_config": DROP,
            "attention_config": {"type": "gqa", "is_causal": True},
            "ffn_config": {"type": "dense"},
            "spec_config": {**FLAT, "schema_version": 1, "algorithm": "dspark", "markov_rank": 32},
        },
        {"layers": (Layer(causal=True),) * 2},
    ),
    "TorchSpec's defaults, and keys that it ignores": (
        "capture_norms",
        {**WINDOWED, "head_dim": DROP, "rope_parameters": DROP, "num_target_layers": 2},
        {"head_size": 16, "rope": Rope(16, 1e4)},
    ),
    "TorchSpec's dflash2": (
        "dflash2",
        {
            **WINDOWED,
            "model_type": "qwen3_dflash2",
            "use_sliding_window": False,
            "kv_lora_rank": 512,
            "v_head_dim": 128,
        },
        {"layers": (Layer(5, True),) * 2},
    ),
    "a Markov head that only the tensors show": (
        "plain",
        {},
        {"markov": Markov(32, "gated", "hidden"), "sample_from_anchor": True},
    ),
    "SGLang's spellings": (
        "plain",
        {
            "dflash_config": DROP,
            "dspark_config": {"dspark_block_size": 8, "dspark_noise_token_id": 259},
            "dspark_target_layer_ids": [0, 2],
            "rope_parameters": {"rope_dim": 8},
            "logit_scale": 0.5,
        },
        {"rope": Rope(8, 1000.0), "logit_scale": 0.5},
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
    "without attention_k_eq_v": {"architectures": ["Gemma4DSparkModel"]},
    "MiniMax-M3 backbone is not supported": {"architectures": ["DSparkMiniMaxDraftModel"]},
    "XPress": {"architectures": ["XPressDraftModel"]},
    "sizes under text_config": {"hidden_size": DROP, "text_config": {"hidden_size": 64}},
    "lilicorr_enabled is true": {"dflash_config": {"lilicorr_enabled": True}},
    "dspark_fixup_head_type 'gru'": {"dspark_fixup_head_type": "gru"},
    "hyper-connections": {"dflash_config": {"use_hc": True}},
    "attention_mode 'dsa'": {"dflash_config": {"attention_mode": "dsa"}},
    "counted from the anchor": {"dflash_config": {"context_window": 128}},
    "schema_version 1": {"spec_config": {"block": {}}},
    "ffn_config of type 'moe'": {
        "spec_config": {"schema_version": 1},
        "ffn_config": {"type": "moe"},
    },
    "longrope": {"rope_scaling": {"rope_type": "longrope"}},
    "hidden_act 'relu'": {"hidden_act": "relu"},
    "linear_attention": {"layer_types": [FULL, "linear_attention"]},
    "rope_theta is missing.*--rope-theta": {"rope_theta": DROP},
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
    edit_config(write_checkpoint(tmp_path), dflash_config=DROP, rope_theta=DROP)
    flags = Overrides(mask_token_id=0, target_layers=[3, 1], rope_theta=50)
    spec = open_checkpoint(tmp_path, flags).spec
    assert (spec.mask_token_id, spec.target_layer_ids, spec.rope.theta) == (0, (3, 1), 50)


@pytest.mark.parametrize(
    ("start", "config", "spec", "flags"),
    [
        (
            "plain",
            {"dflash_config": NO_LIST, "num_target_layers": 36},
            {"target_layer_ids": (1, 17, 33)},
            {"target_layers": [5, 19, 33]},
        ),
        (
            "capture_norms",
            {"target_layer_ids": DROP, "num_target_layers": 2, "target_num_hidden_layers": 36},
            {"target_layer_ids": (1, 33)},
            {"target_layers": [5, 19]},
        ),
        ("plain", {"backbone_rotary_base": 5e6}, {"backbone_theta": 5e6}, {"rope_theta": 5e6}),
        ("capture_norms", {"block_size": DROP}, {"block_size": 16}, {"block_size": 7}),
        ("plain", {"rope_parameters": {"partial_rotary_factor": 0.25}}, {}, {"rope_dims": 8}),
        ("dspark_reduced", {"sample_from_anchor": DROP}, {}, {"sample_from_anchor": True}),
        (
            "plain",
            DEEPSPEC | {"target_layer_ids": [0, 3]},
            {"target_layer_ids": (0, 3), "sample_from_anchor": True, "after_final_norm": True},
            {"after_final_norm": False},
        ),
    ],
)
def test_a_fallback_warns_until_its_flag_is_given(tmp_path, start, config, spec, flags):
    base, overrides = FEATURES[start], Overrides(**flags)
    case = Case(changed(base.config, **config), replace(base.spec, **spec), False)
    with pytest.warns(DFlashWarning, match=f"give {overrides.arguments()[0]}$"):
        assert open_checkpoint(write_checkpoint(tmp_path, case)).spec == case.spec
    assert open_checkpoint(tmp_path, overrides).spec == overrides.apply(case.spec) != case.spec


def test_a_block_size_flag_does_not_move_the_anchor(tmp_path):
    write_checkpoint(tmp_path, "dspark_reduced")
    edit_config(tmp_path, sample_from_anchor=DROP, speculators_config=proposing(7))
    spec = open_checkpoint(tmp_path, Overrides(block_size=7)).spec
    assert (spec.block_size, spec.sample_from_anchor) == (7, False)


def test_only_some_trainers_take_the_targets_embedding_scale(tmp_path):
    gemma = SimpleNamespace(vocab_size=512, layer_count=4, embedding_scale=8.0)

    def scale(name):
        checkpoint = open_checkpoint(write_checkpoint(tmp_path / name, name), target=gemma)
        return checkpoint.spec.embedding_scale

    with pytest.warns(DFlashWarning, match="--embedding-scale"):
        assert scale("plain") == 8
    assert scale("reduced_vocabulary") == scale("capture_norms") == 1


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("plain", {"^fc": "context_proj", "^hidden_norm": "context_norm", "^norm": "final_norm"}),
        ("dspark_rnn_confidence", {"^markov_head.": "", "_head.proj": "_proj"}),
        ("dspark_gated", {"^": "_orig_mod.draft_model."}),
        (
            "lilicorr",
            {
                "feature_mlp.0": "feature_norm",
                r"(feature_mlp).1|(\.mlp).0": r"\1\2.up_proj",
                r"(feature_mlp).3|(\.mlp).2": r"\1\2.down_proj",
            },
        ),
    ],
)
def test_other_trainers_tensor_names(tmp_path, name, spellings):
    def respell(key):
        return reduce(lambda text, rule: re.sub(*rule, text), spellings.items(), key)

    write_checkpoint(tmp_path, name)
    extra = {"verifier_norm.weight": np.ones(64, np.float32)}
    edit_tensors(tmp_path, lambda tensors: extra | {respell(k): v for k, v in tensors.items()})
    read = {role: weight.array() for role, weight in open_checkpoint(tmp_path).weights.items()}
    np.testing.assert_equal(read, draft_weights(FEATURES[name].spec))


def test_experts_are_known_by_their_tensors(tmp_path):
    write_checkpoint(tmp_path)
    expert = {"layers.0.mlp.experts.0.up_proj.weight": np.ones((2, 2), np.float32)}
    with refused("mixture-of-experts backbone is not supported"):
        open_checkpoint(edit_tensors(tmp_path, lambda tensors: tensors | expert))


def test_gemmas_norms_get_their_one(tmp_path):
    weights = open_checkpoint(edit_config(write_checkpoint(tmp_path), use_gemma_norm=True)).weights
    for role, values in draft_weights(FEATURES["plain"].spec).items():
        np.testing.assert_equal(weights[role].array(), values + np.float32("norm" in role))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"residual_gain": 2}, "unknown keys were ignored: residual_gain$"),
        ({"architectures": ["NewDraftModel"]}, "class NewDraftModel is unknown"),
        ({"layer_types": [SLIDING, FULL], "sliding_window": 4}, "sliding layers get no window"),
    ],
)
def test_doubtful_configs_warn(tmp_path, changes, message):
    with pytest.warns(DFlashWarning, match=message):
        open_checkpoint(edit_config(write_checkpoint(tmp_path), **changes))


@pytest.mark.parametrize(
    ("table", "key", "value"),
    [
        ("dflash_config", "residual_gain", 2),
        ("dflash_config", "use_qk_norm", False),
        # Each of these is known in another place, or beside another key.
        ("dflash_config", "rope_type", "yarn"),
        ("dflash_config", "num_experts", 8),
        ("dflash_config", "sliding_window", 4),
        ("dflash_config", "swa_window_size", 4),
        ("dflash_config", "shift_label", True),
        ("dspark_config", "residual_gain", 2),
        ("draft_residual", "gain", 2),
    ],
)
def test_an_unknown_key_in_a_drafts_table_stops_it_until_allowed(tmp_path, table, key, value):
    edit_config(write_checkpoint(tmp_path), **{table: {key: value}}, use_sliding_window=DROP)
    with refused(f"{table}.{key}. .*--allow-unknown-keys"):
        open_checkpoint(tmp_path)
    with pytest.warns(DFlashWarning, match=f"ignored: {table}.{key}$"):
        assert open_checkpoint(tmp_path, allow_unknown_keys=True).spec == FEATURES["plain"].spec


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
