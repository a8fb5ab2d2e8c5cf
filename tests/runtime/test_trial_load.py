"""libllama judges a target, in a child process, and we pass its answer on."""

import subprocess
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import dflash_gguf as dg
from dflash_gguf.formats.gguf.tensor_types import NewerType
from dflash_gguf.runtime.target import passed_trials, trial_load
from dflash_gguf.validate.rules.target import TrialLoad
from support.checkpoints import refused
from support.gguf_edit import Gguf, Tensor
from support.load_gguf import load_outcomes
from support.targets import LAYERS, target_io

TOKENS = "tokenizer.ggml.tokens"

# libllama takes the process down on each of these.
FATAL = [
    ("llama", lambda g: g.key(".attention.head_count_kv", [2, 2, 4, 2])),
    ("llama", lambda g: g.key(".attention.layer_norm_rms_epsilon", float("nan"))),
    ("llama", lambda g: g.key(".rope.scaling.type", "odd")),
    ("llama", lambda g: g.key(".expert_count", 2)),
    ("llama", lambda g: g.key(".expert_used_count", 2)),
    ("llama", lambda g: g.key(".expert_group_count", 2)),
    ("llama", lambda g: g.key("tokenizer.ggml.model", "llama")),
    ("llama", lambda g: g.key(TOKENS, [*g.entries[TOKENS].value[:-1], "a"])),
    ("llama", lambda g: g.key(TOKENS, [*g.entries[TOKENS].value[:-1], "a\0b"])),
    ("llama", lambda g: g.tensor("output_norm.weight", (64,), Type.F16)),
    ("llama", lambda g: g.change("token_embd.weight", type=Type.I32)),
    ("llama", lambda g: g.key(".block_count", 0)),
    ("llama", lambda g: g.key(".block_count", 600)),
    ("llama", lambda g: g.key(".nextn_predict_layers", 5)),
    ("qwen2", lambda g: g.key(".attention.head_count", 4)),
    ("qwen3", lambda g: g.key(".rope.dimension_count", 16)),
    ("qwen3moe", lambda g: g.drop(".expert_count")),
    ("qwen3moe", lambda g: g.key(".expert_used_count", 5)),
    ("qwen35", lambda g: g.key(".rope.dimension_count", 15)),
    ("qwen35", lambda g: g.key(".rope.dimension_sections", [0] * 4, "INT32")),
    ("qwen35", lambda g: g.key(".full_attention_interval", 0)),
    ("qwen35", lambda g: g.key(".ssm.inner_size", 256)),
    ("qwen3next", lambda g: g.drop("blk.0.attn_qkv.weight")),
    ("gemma4", lambda g: g.key(".attention.sliding_window_pattern", [False] * 4)),
    ("gemma4", lambda g: g.key(".attention.shared_kv_layers", 1)),
    ("gemma4", lambda g: g.key(".attention.shared_kv_layers", 4)),
    ("gpt-oss", lambda g: g.key(".attention.value_length", 64)),
    ("gpt-oss", lambda g: g.key(".attention.sliding_window_pattern", 1)),
]


@pytest.fixture
def shared_trials():
    """None are shared here."""


@pytest.fixture
def edited(pair, tmp_path):
    def write(architecture, edit, name="target"):
        return edit(Gguf.read(pair(architecture)[0])).write(tmp_path / f"{name}.gguf")

    return write


def codes(report):
    return [finding.code for finding in report.findings]


def test_what_kills_libllama_is_an_error_here(edited, capfd, subtests):
    paths = [edited(name, edit, str(i)) for i, (name, edit) in enumerate(FATAL)]
    assert load_outcomes(paths) == ["dies"] * len(paths)
    for path in paths:
        with subtests.test(path.name), refused(path.name):
            dg.Engine(path, threads=1).generate("Hi there", max_tokens=2)
    assert not capfd.readouterr().err


def as_ollama_exports(file):
    file.tensors["blk.0.ssm_dt"] = file.tensors.pop("blk.0.ssm_dt.bias")
    return file.key(".rope.dimension_sections", [3, 3, 2], "INT32")


@pytest.mark.parametrize(
    ("architecture", "edit", "says"),
    [
        ("llama", lambda g: g.tensor("output_norm.weight", (64,), Type.F16), "it aborts"),
        ("qwen35", as_ollama_exports, "dimension_sections"),
        ("gemma4", lambda g: g.key(".attention.shared_kv_layers", 1), "it aborts (llama-"),
    ],
)
def test_validate_gives_libllamas_cause(architecture, edit, says, edited, pair):
    report = dg.validate_draft(pair()[1], edited(architecture, edit), select="P017")
    assert [says in finding.message for finding in report.failures] == [True]
    assert set(report.engines.values()) == {"refused"}


@pytest.mark.parametrize(
    "edit",
    [
        lambda g: g.key("tokenizer.ggml.pre", "unheard-of"),
        lambda g: g.key("prism.hadamard.version", 9),
        lambda g: g.change("blk.0.ffn_up.weight", type=144),
    ],
)
def test_what_libllama_lacks_is_not_called_damaged(edit, edited, pair):
    path = edited("llama", edit)
    assert codes(dg.validate_draft(pair()[1], path, select="P017,P019")) == ["P019"]
    with refused("libllama does not support"):
        dg.Engine(path)


def test_header_only_says_what_it_left_unchecked(edited, pair):
    path = edited("llama", lambda g: g.key(".expert_count", 2))
    assert codes(dg.validate_draft(pair()[1], path, header_only=True)) == ["P010", "P022"]
    assert codes(dg.validate_draft(*pair()[::-1])) == ["P010"]


def test_a_file_that_changes_is_tried_again(edited):
    dg.Engine(edited("llama", lambda g: g), threads=1).close()
    with refused("aborts"):
        dg.Engine(edited("llama", lambda g: g.key(".expert_count", 2)), threads=1)


@pytest.fixture
def children(tmp_path, monkeypatch):
    """Gives how many trials a new process would start to load a target."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def count(path, **options):
        trial_load._ask_child.cache_clear()
        with mock.patch("subprocess.run", wraps=subprocess.run) as run, suppress(dg.DFlashError):
            dg.Target(path, **options).close()
        return run.call_count

    return count


def test_a_trial_that_passed_is_remembered_on_disk(children, edited, tmp_path):
    path = edited("llama", lambda g: g)
    assert [children(path, threads=threads) for threads in (1, 1, 2)] == [1, 0, 0]
    assert children(path, threads=1, capture=[1]) == 1
    for record in (tmp_path / "cache").rglob("trials/*"):
        record.write_text('{"missing_la')
    assert [children(path, threads=1) for _ in range(2)] == [1, 0]
    with mock.patch.object(passed_trials, "_installation", lambda: ["another release"]):
        assert children(path, threads=1) == 1
    edited("llama", lambda g: g.key(".expert_count", 2))
    assert [children(path, threads=1) for _ in range(2)] == [1, 1]


def test_few_trials_are_kept_and_a_load_needs_none(children, pair, tmp_path, monkeypatch):
    monkeypatch.setattr(passed_trials, "_MOST_KEPT", 2)
    for key in "abc":
        passed_trials.remember(key, TrialLoad())
    assert len(list((tmp_path / "cache").rglob("trials/*"))) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(pair()[0]))
    with dg.Target(pair()[0], threads=1) as target:
        assert target.feed([1])[1].size


def fuse_gates(file):
    fusions = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for layer in range(0, LAYERS, 2):
        for whole, parts in fusions.items():
            a, b = (file.tensors.pop(f"blk.{layer}.{part}.weight") for part in parts)
            shape = (a.shape[0] + b.shape[0], a.shape[1])
            file.tensors[f"blk.{layer}.{whole}.weight"] = Tensor(shape, a.type, a.data + b.data)
    return file


def test_a_fused_qwen35_target_gives_the_unfused_ones_text(edited, pair):
    (unfused, draft), fused = pair("qwen35"), edited("qwen35", fuse_gates)
    engines = dg.Engine(unfused, threads=1), dg.Engine(fused, draft, threads=1, width=6)
    plain, drafted = (engine.generate("Hi", max_tokens=24).tokens for engine in engines)
    assert drafted == plain
    verdicts = dg.validate_draft(draft, fused).verdicts
    knows_it = [name for name, found in verdicts.items() if "fused" not in str(found.reasons)]
    assert knows_it == ["llama.cpp", "dflash-gguf"]


@pytest.mark.parametrize("kind", NewerType)
def test_the_newest_tensor_types_run(kind, edited, pair, tmp_path):
    rng = np.random.default_rng(0)

    def payload(count):
        if kind == NewerType.F8_E4M3:
            return rng.integers(0, 0x20, count, "u1") | rng.choice(np.uint8([0, 0x80]), count)
        scales = np.full((count // 64, 1), 0.1, "f2").view("u1")
        return np.hstack([scales, rng.integers(0, 256, (count // 64, 16), "u1")])

    def quantise(file):
        for name, tensor in file.tensors.items():
            if len(tensor.shape) == 2:
                file.change(name, type=kind, data=payload(np.prod(tensor.shape)).tobytes())
        return file

    target = edited("llama", quantise)
    with pytest.warns(dg.DFlashWarning, match="ik will refuse this pair.*" + kind.name):
        draft = dg.convert_model(pair()[1], target, tmp_path / "draft.gguf", dialect="ik")
    engine = dg.Engine(target, draft, threads=1)
    assert len(engine.generate([300], max_tokens=4).tokens) == 4


@pytest.mark.filterwarnings("error::dflash_gguf.formats.errors.DFlashWarning")
@pytest.mark.parametrize("cache_type", ["f16", "q8_0", "f32"])
@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma4"])
def test_a_target_on_our_kernels_gets_no_warning(architecture, cache_type, open_engine):
    open_engine(architecture, cache_type=cache_type).close()


def test_a_target_that_is_not_causal_runs_only_without_a_draft(edited, pair):
    target = edited("llama", lambda g: g.key(".attention.causal", False))
    assert len(dg.Engine(target, threads=1).generate([300], max_tokens=3).tokens) == 3
    assert [f.code for f in dg.validate_draft(pair()[1], target).failures] == ["P021"]
    with refused("not causal"):
        dg.Engine(target, pair()[1], threads=1)


def test_a_layer_that_cannot_be_captured_is_foreseen(pair, tmp_path):
    target, draft = pair("qwen2")
    path = Gguf.read(draft).key(".target_layers", [0, 2], "INT32").write(tmp_path / "draft.gguf")
    report = dg.validate_draft(path, target)
    assert [f.code for f in report.failures] == ["P020"]
    assert report.engines["dflash-gguf"] == "refused"
    with refused("layer -1 of this qwen2 target cannot be captured"):
        dg.Engine(target, path, threads=1)


def test_the_embedding_and_the_final_norm_can_be_captured(pair):
    target, tokens = pair()[0], [300, 72, 105]
    with dg.Target(target, capture=[-1, LAYERS], threads=1) as model:
        features, logits = model.feed(tokens, outputs=3)
    (embedded, normed), (embedding, head) = np.hsplit(features, 2), target_io(target)
    np.testing.assert_array_equal(embedded, embedding[tokens])
    np.testing.assert_allclose(normed @ head.T, logits, atol=1e-3)


def test_a_draft_of_the_final_norm_is_given_that(pair, tmp_path):
    target, raw = pair("llama", "last_layer")
    with pytest.warns(dg.DFlashWarning, match="captured before it"):
        draft = dg.convert_model(
            raw, None, tmp_path / "draft.gguf", dialect="ik", after_final_norm=True
        )
    assert dg.Drafter(draft, target).target_layer_ids == (0, 1, LAYERS)
    versions = [
        Gguf.read(path).entries["dflash_gguf.format_version"].value for path in (raw, draft)
    ]
    assert versions == [1, 2]
    plain, drafted = (dg.Engine(target, d).generate("Hi", max_tokens=9) for d in (None, draft))
    assert drafted.tokens == plain.tokens
