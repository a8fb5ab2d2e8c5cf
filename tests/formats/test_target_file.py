import pytest

from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.target.file import read_target
from support.gguf_edit import Gguf, draft_gguf
from support.targets import ARCHITECTURES, ROPE_SECTIONS, write_target
from support.tokenizer import CHAT_TEMPLATE

TOKENS = "tokenizer.ggml.tokens"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_reads_each_architecture(architecture, tmp_path):
    target = read_target(write_target(tmp_path / "t.gguf", architecture))
    sizes = target.hidden_size, target.layer_count, target.vocab_size, target.context_length
    assert sizes == (64, 4, 512, 2048)
    assert (target.architecture, target.chat_template) == (architecture, CHAT_TEMPLATE)
    assert target.head.name == "output.weight"
    assert target.has_layer_taps == (architecture != "qwen2")
    assert target.embedding_scale == (8 if architecture == "gemma4" else 1)
    assert target.rope_sections == (ROPE_SECTIONS if architecture == "qwen35" else ())


def test_tied_head_and_prediction_layers(tmp_path):
    path = write_target(tmp_path / "t.gguf", tied=True)
    target = read_target(Gguf.read(path).key(".nextn_predict_layers", 1).write(path))
    assert target.head == target.embedding
    assert target.layer_count == 3


def test_splits_are_found_from_any_of_them(tmp_path):
    first = write_target(tmp_path / "t.gguf", splits=3)
    whole = read_target(write_target(tmp_path / "whole.gguf"))
    split = read_target(tmp_path / "t-00002-of-00003.gguf")
    assert (split.path, len(split.paths)) == (first, 3)
    assert split.tensors.keys() == whole.tensors.keys()
    assert split.fingerprint() == whole.fingerprint()

    split.paths[2].unlink()
    with pytest.raises(DFlashError, match=r"00003-of-00003\.gguf: this split .* is missing"):
        read_target(first)
    with pytest.raises(DFlashError, match="not named so"):
        read_target(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda g: g.drop("general.architecture"), "general.architecture is missing"),
        (lambda g: g.drop(TOKENS), "tokens is missing"),
        (lambda g: g.key(".embedding_length", "64"), "STRING, not UINT32"),
        (lambda g: g.drop("token_embd.weight"), "token_embd.weight is missing"),
        (lambda g: g.tensor("output.weight", (500, 64)), r"shape \[500, 64\]"),
        (lambda g: g.change("token_embd.weight", type=144), "unsupported tensor type 144"),
    ],
)
def test_damaged_target_gets_its_cause(edit, cause, tmp_path):
    path = write_target(tmp_path / "t.gguf")
    with pytest.raises(DFlashError, match=cause):
        read_target(edit(Gguf.read(path)).write(path))


def test_cut_off_target_and_draft_as_target(tmp_path):
    path = write_target(tmp_path / "t.gguf")
    with pytest.raises(DFlashError, match="a draft, which cannot run without a target"):
        read_target(draft_gguf(path).write(tmp_path / "d.gguf"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DFlashError, match="cut off"):
        read_target(path)
