import pytest
from gguf import GGMLQuantizationType as Type

from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.target_file import open_target
from support.gguf_edit import Gguf, draft_gguf
from support.load_gguf import load_outcomes
from support.targets import ARCHITECTURES, ROPE_SECTIONS, write_target
from support.tokenizer import CHAT_TEMPLATE

TOKENS = "tokenizer.ggml.tokens"

# libllama takes the process down on each of these.
FATAL = [
    ("llama", lambda g: g.key(".block_count", 0)),
    ("llama", lambda g: g.key(".block_count", 600)),
    ("llama", lambda g: g.key(".nextn_predict_layers", 5)),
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
    ("qwen2", lambda g: g.key(".attention.head_count", 4)),
    ("qwen3", lambda g: g.key(".rope.dimension_count", 16)),
    ("qwen3moe", lambda g: g.drop(".expert_count")),
    ("qwen3moe", lambda g: g.key(".expert_used_count", 5)),
    ("qwen35", lambda g: g.key(".rope.dimension_count", 15)),
    ("qwen35", lambda g: g.key(".rope.dimension_sections", [0] * 4, "INT32")),
    ("qwen35", lambda g: g.key(".full_attention_interval", 0)),
    ("qwen35", lambda g: g.key(".ssm.inner_size", 256)),
    ("qwen3next", lambda g: g.drop("blk.0.attn_qkv.weight")),
    ("gemma4", lambda g: g.key(".attention.sliding_window", 1 << 31)),
    ("gemma4", lambda g: g.key(".attention.sliding_window_pattern", [False] * 4)),
    ("gpt-oss", lambda g: g.key(".attention.value_length", 64)),
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_reads_each_architecture(architecture, tmp_path):
    target = open_target(write_target(tmp_path / "t.gguf", architecture))
    sizes = target.hidden_size, target.layer_count, target.vocab_size, target.context_length
    assert sizes == (64, 4, 512, 2048)
    assert (target.architecture, target.chat_template) == (architecture, CHAT_TEMPLATE)
    assert target.head.name == "output.weight"
    assert target.has_layer_taps == (architecture != "qwen2")
    assert target.embedding_scale == (8 if architecture == "gemma4" else 1)
    assert target.rope_sections == (ROPE_SECTIONS if architecture == "qwen35" else ())


def test_tied_head_and_prediction_layers(tmp_path):
    path = write_target(tmp_path / "t.gguf", tied=True)
    target = open_target(Gguf.read(path).key(".nextn_predict_layers", 1).write(path))
    assert target.head is target.embedding
    assert target.layer_count == 3


def test_splits_are_found_from_any_of_them(tmp_path):
    first = write_target(tmp_path / "t.gguf", splits=3)
    whole = open_target(write_target(tmp_path / "whole.gguf"))
    split = open_target(tmp_path / "t-00002-of-00003.gguf")
    assert (split.path, len(split.paths)) == (first, 3)
    assert split.tensors.keys() == whole.tensors.keys()
    assert split.fingerprint() == whole.fingerprint()

    split.paths[2].unlink()
    with pytest.raises(DFlashError, match=r"00003-of-00003\.gguf: this split .* is missing"):
        open_target(first)
    with pytest.raises(DFlashError, match="not named so"):
        open_target(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda g: g.drop("general.architecture"), "general.architecture is missing"),
        (lambda g: g.drop(TOKENS), "tokens is missing"),
        (lambda g: g.key(".embedding_length", "64"), "STRING, not UINT32"),
        (lambda g: g.drop("token_embd.weight"), "token_embd.weight is missing"),
        (lambda g: g.tensor("output.weight", (500, 64)), r"shape \[500, 64\]"),
        (lambda g: g.change("token_embd.weight", type=144), "unknown tensor type 144"),
    ],
)
def test_damaged_target_gets_its_cause(edit, cause, tmp_path):
    path = write_target(tmp_path / "t.gguf")
    with pytest.raises(DFlashError, match=cause):
        open_target(edit(Gguf.read(path)).write(path))


def test_cut_off_target_and_draft_as_target(tmp_path):
    path = write_target(tmp_path / "t.gguf")
    with pytest.raises(DFlashError, match=r"DFlash draft.*swapped"):
        open_target(draft_gguf(path).write(tmp_path / "d.gguf"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DFlashError, match="cut off"):
        open_target(path)


def test_what_kills_libllama_is_refused(tmp_path):
    paths = [
        edit(Gguf.read(write_target(tmp_path / "t.gguf", name))).write(tmp_path / f"{i}.gguf")
        for i, (name, edit) in enumerate(FATAL)
    ]
    assert load_outcomes(paths) == ["dies"] * len(paths)
    for path in paths:
        with pytest.raises(DFlashError, match=path.name):
            open_target(path)
