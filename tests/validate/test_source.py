from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from dflash_gguf import convert_model
from dflash_gguf.formats.draft.spec import Rope
from dflash_gguf.validate import check_draft
from support.checkpoints import edit_tensors, refused
from support.defects import PATTERN, PLAIN, WINDOW
from support.drafts import FEATURES, draft_weights, write_checkpoint
from support.gguf_edit import draft_gguf
from support.targets import target_io


@pytest.fixture
def audit(tmp_path):
    def run(file, feature="plain", seed=0):
        source = write_checkpoint(tmp_path / "checkpoint", feature, seed)
        report = check_draft(file.write(tmp_path / "draft.gguf"), source=source, select="S")
        return [f"{finding.code} {finding.message}" for finding in report.findings]

    return run


@pytest.mark.parametrize("feature", FEATURES)
def test_faithful_file_passes(feature, target, audit):
    (summary,) = audit(draft_gguf(target, feature, "ik"), feature)
    assert summary.startswith("S004")
    assert summary.endswith("0.00%")


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_1", "Q4_0"])
def test_each_type_explains_its_own_error_and_no_more(kind, target, audit):
    file = draft_gguf(target, kind=Type[kind])
    assert [line[:4] for line in audit(file)] == ["S004"]
    gain = {"F16": 1.01, "BF16": 1.01, "Q8_0": 1.05}.get(kind, 1.5)
    file.tensor("fc.weight", draft_weights(PLAIN)["fc"] * np.float32(gain), Type[kind])
    assert audit(file)[0].startswith("S003 fc.weight is off by")


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"rope": Rope(32, 1e6)}, "rope.theta is 1000000, and the checkpoint's 1000"),
        ({"rope": Rope(16, 1e3)}, "rope.dims is 16, and the checkpoint's 32"),
        ({"target_layer_ids": (1, 3)}, "target_layer_ids is [1, 3], and the checkpoint's [0, 2]"),
        ({"block_size": 16}, "block_size is 16, and the checkpoint's 8"),
        ({"mask_token_id": 4}, "mask_token_id is 4, and the checkpoint's 259"),
        ({"rms_eps": 1e-5}, "rms_eps is 1e-05, and the checkpoint's 1e-06"),
        ({"sample_from_anchor": True}, "sample_from_anchor is True, and the checkpoint's False"),
    ],
)
def test_wrong_setting_is_named_with_both_values(change, line, target, audit):
    assert audit(draft_gguf(target, replace(PLAIN, **change)))[:-1] == [f"S001 {line}"]


def test_what_the_config_leaves_open_is_not_held_against_the_file(target, audit):
    config = FEATURES["plain"].config
    maskless = config | {"dflash_config": {"block_size": 8, "target_layer_ids": [0, 1]}}
    file = draft_gguf(target, replace(PLAIN, embedding_scale=8.0))
    lines = audit(file, replace(FEATURES["plain"], config=maskless))
    assert lines[:-1] == ["S001 target_layer_ids is [0, 2], and the checkpoint's [0, 1]"]


def test_dropped_windows_are_found(target, audit):
    file = draft_gguf(target, "sliding_and_full", "ik").drop(WINDOW, PATTERN)
    line = "S001 layer_windows is [None, None], and the checkpoint's [6, None]"
    assert line in audit(file, "sliding_and_full")


def test_dropped_and_added_tensors_are_found(target, audit):
    assert "lm_head.weight is not in the file" in audit(draft_gguf(target), "own_head")[0]
    assert "S002 blk.0.attn_sinks.weight is not in the checkpoint" in audit(
        draft_gguf(target, "sinks")
    )
    assert len(audit(draft_gguf(target, "own_embedding_and_head"))) == 1


def test_keys_permuted_for_another_rope_layout_are_found(target, audit):
    keys = draft_weights(PLAIN)["layers.0.k"]
    interleaved = keys.reshape(2, 2, 16, 64).swapaxes(1, 2).reshape(keys.shape)
    lines = audit(draft_gguf(target).tensor("blk.0.attn_k.weight", interleaved))
    assert lines[0].startswith("S003 blk.0.attn_k.weight")


def test_another_revision_of_the_weights_is_found(target, audit):
    assert sum(line.startswith("S003") for line in audit(draft_gguf(target), seed=1)) == 25


@pytest.mark.parametrize("feature", ["plain", "own_embedding_and_head"])
def test_a_mask_embedding_must_be_in_the_files_table(feature, target, tmp_path):
    torch = pytest.importorskip("torch")
    source = write_checkpoint(tmp_path / "checkpoint", feature)

    def convert(name, **options):
        return convert_model(source, target, tmp_path / name, type="q8_0", **options)

    def errors(draft):
        report = check_draft(draft, target, source=source, select="S")
        return [f"{finding.code} {finding.message}" for finding in report.failures]

    without_row = convert("without-row.gguf", io="self-contained")
    row = torch.linspace(-1, 1, PLAIN.hidden_size)
    content = {"mask_token_id": PLAIN.mask_token_id, "embedding": row}
    torch.save(content, source / "mask_embedding.pt")

    assert errors(convert("faithful.gguf")) == []
    assert errors(without_row)[-1].startswith("S003 the mask token's row of token_embd.weight")
    without_table = draft_gguf(target).write(tmp_path / "without-table.gguf")
    assert "S002 the checkpoint's mask embedding is not in the file" in errors(without_table)


@pytest.mark.filterwarnings("ignore::dflash_gguf.formats.errors.DFlashWarning")
def test_a_flag_that_a_warning_asked_for_is_no_fault(target, tmp_path):
    config = FEATURES["plain"].config | {"rope_parameters": {"partial_rotary_factor": 0.5}}
    source = write_checkpoint(tmp_path / "checkpoint", replace(FEATURES["plain"], config=config))
    ours = convert_model(source, target, tmp_path / "ours.gguf", rope_dims=np.int64(16))
    theirs = draft_gguf(target, "partial_rotary").write(tmp_path / "theirs.gguf")
    assert [check_draft(path, source=source).ok for path in (ours, theirs)] == [True, False]


def test_a_table_may_be_left_out_only_if_it_is_a_copy_of_the_targets(target, tmp_path):
    source, (embedding, head) = write_checkpoint(tmp_path / "checkpoint"), target_io(target)
    edit_tensors(source, lambda t: t | {"embed_tokens.weight": embedding, "lm_head.weight": head})
    draft = convert_model(source, target, tmp_path / "draft.gguf", io="shared")
    assert check_draft(draft, target, source=source).ok
    assert "only a --target" in check_draft(draft, source=source).failures[0].message
    # A fine-tune moves a row by less than four-bit quantisation would.
    edit_tensors(source, lambda t: t | {"lm_head.weight": head * np.float32(1.05)})
    assert "is no copy" in check_draft(draft, target, source=source).failures[0].message
    with refused("head is its own"):
        convert_model(source, target, draft, io="shared", force=True)
