"""Checkpoint to GGUF: values, the target's part, IO modes and engine limits."""

import math
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from dflash_gguf.convert import convert_model
from dflash_gguf.formats.errors import DFlashWarning
from dflash_gguf.formats.gguf.weights import Weight
from dflash_gguf.formats.target.file import read_target
from support.checkpoints import DROP, edit_config, edit_tensors, raw, refused, stored
from support.drafts import FEATURES, draft_weights, write_checkpoint
from support.sound import open_draft
from support.targets import HIDDEN, Q8_0, target_io, write_target
from support.tokenizer import MASK

quiet = pytest.mark.filterwarnings("ignore::dflash_gguf.formats.errors.DFlashWarning")


def values(path):
    return {role: weight.array() for role, weight in stored(path).items()}


@quiet
@pytest.mark.parametrize("name", FEATURES)
def test_every_feature_survives_conversion(tmp_path, target, out, name):
    source, spec = write_checkpoint(tmp_path, name), FEATURES[name].spec
    convert_model(source, target, out, type="f32", allow_unsupported=True)
    assert open_draft(out).spec == spec
    np.testing.assert_equal(values(out), draft_weights(spec))


def test_the_gguf_package_reads_the_file(source, target, out):
    reader = gguf.GGUFReader(convert_model(source, target, out, type="f32"))
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    np.testing.assert_equal(tensors["fc.weight"], draft_weights(FEATURES["plain"].spec)["fc"])
    assert reader.fields["dflash.target_layers"].contents() == [1, 3]
    assert reader.fields["tokenizer.ggml.mask_token_id"].contents() == MASK


def test_the_same_input_gives_the_same_bytes(source, target, tmp_path, monkeypatch):
    first = convert_model(source, target, tmp_path / "a.gguf").read_bytes()
    monkeypatch.chdir(source)
    assert convert_model(".", target).read_bytes() == first
    assert (source / "draft-q8_0.gguf").exists()
    assert str(tmp_path).encode() not in first


def test_provenance_names_the_source_and_target(source, target, out):
    provenance = open_draft(convert_model(source, target, out)).provenance
    assert (provenance.source, provenance.target_name) == ("draft", "tiny llama")
    assert provenance.target_fingerprint == read_target(target).fingerprint()


@pytest.mark.parametrize(
    ("architecture", "config", "expected"),
    [
        ("gemma4", {}, {"embedding_scale": math.sqrt(HIDDEN)}),
        ("gemma4", {"input_embedding_scale": 2.0}, {"embedding_scale": 2.0}),
        ("qwen35", {}, {"rope_sections": (16, 0, 0, 0)}),
        ("llama", {"vocab_size": DROP}, {}),
        ("llama", {"vocab_size": 508}, {}),
    ],
)
@quiet
def test_a_split_target_supplies_the_rest(source, tmp_path, out, architecture, config, expected):
    target = write_target(tmp_path / "t.gguf", architecture, splits=2)
    convert_model(edit_config(source, **config), target, out)
    assert open_draft(out).spec == replace(FEATURES["plain"].spec, **expected)


@quiet
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"hidden": 96}, "hidden size is 96, the draft's 64"),
        ({"layers": 2}, "it has 2 layers, and the draft reads layer 2"),
        ({"vocab": 600}, "it has 600 tokens, the draft 512"),
    ],
)
def test_a_wrong_target_is_refused(source, tmp_path, out, sizes, message):
    with refused(message):
        convert_model(source, write_target(tmp_path / "t.gguf", **sizes), out)


def test_only_lucebox_needs_no_target(source, out):
    with refused("tokenizer. Give the target with --target"):
        convert_model(source, None, out)
    with pytest.warns(DFlashWarning, match="built-in mask id"):
        assert open_draft(convert_model(source, None, out, dialect="lucebox")).dialect == "lucebox"


@pytest.mark.parametrize("tied", [False, True])
def test_self_contained_copies_the_targets_tables_as_they_are(source, tmp_path, out, tied):
    target = read_target(write_target(tmp_path / "t.gguf", tied=tied, type=Q8_0))
    copied = raw(stored(convert_model(source, target.path, out, io="self-contained", type="q4_0")))
    theirs = raw({"embedding": Weight.stored(target.embedding), "head": Weight.stored(target.head)})
    assert {role: copied[role] for role in theirs} == theirs


def test_shared_drops_tables_only_if_they_are_the_targets(source, target, out):
    embedding, head = target_io(target)
    edit_tensors(source, lambda t: t | {"embed_tokens.weight": embedding, "lm_head.weight": head})
    assert (
        open_draft(convert_model(source, target, out, io="shared")).spec == FEATURES["plain"].spec
    )
    embedding[MASK] *= -1
    edit_tensors(source, lambda t: t | {"embed_tokens.weight": embedding})
    with refused("embedding is its own"):
        convert_model(source, target, out, io="shared", force=True)


@pytest.mark.parametrize(("dialect", "own_head"), [("llama.cpp", False), ("ik", True)])
def test_a_mask_embedding_replaces_one_input_row(source, target, out, dialect, own_head):
    row = torch.arange(HIDDEN, dtype=torch.bfloat16)
    torch.save({"mask_token_id": MASK, "embedding": row}, source / "mask_embedding.pt")
    written = values(convert_model(source, target, out, type="f32", dialect=dialect))
    embedding, head = target_io(target)
    embedding[MASK] = np.arange(HIDDEN)
    np.testing.assert_equal(written["embedding"], embedding)
    # ik would take a lone embedding for the head too.
    np.testing.assert_equal(written.get("head"), head if own_head else None)


def test_a_mask_embedding_for_another_token_is_refused(source, target, out):
    torch.save({"mask_token_id": 7, "embedding": torch.ones(HIDDEN)}, source / "mask_embedding.pt")
    with refused("for mask token 7"):
        convert_model(source, target, out)


def test_a_refusing_engine_stops_the_conversion_and_names_others(tmp_path, target, out):
    source = write_checkpoint(tmp_path, "biases")
    with refused("llama.cpp would refuse .*attention biases. Use --dialect ik or .*unsupported"):
        convert_model(source, target, out)
    assert not out.exists()
    with pytest.warns(DFlashWarning, match="llama.cpp will refuse"):
        assert open_draft(
            convert_model(source, target, out, allow_unsupported=True)
        ).spec.attention_bias


def test_other_maths_in_the_engine_warns(tmp_path, target, out):
    with pytest.warns(DFlashWarning, match="llama.cpp will accept fewer.*one flag governs"):
        convert_model(write_checkpoint(tmp_path, "sliding_and_full"), target, out)


@pytest.mark.parametrize(
    "option",
    [
        {"type": "q3"},
        {"dialect": "llama.cpp-early"},
        {"io": "mixed"},
        {"mask_token_id": -1},
        {"mask_token_id": 512},
        {"target_layers": []},
        {"target_layers": [-2, 2]},
        {"rope_theta": float("nan")},
        {"rope_dims": 33},
        {"rope_layout": "odd"},
        {"block_size": 1},
        {"embedding_scale": 0},
        {"block_size": "8"},
        {"target_layers": "0,2"},
        {"causal": "yes"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(source, target, out, option):
    with refused("--" + next(iter(option)).replace("_", "-")):
        convert_model(source, target, out, **option)
