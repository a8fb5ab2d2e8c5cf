from dataclasses import replace
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type

from dflash_gguf.formats.draft.dialects import DIALECTS
from dflash_gguf.formats.draft.file import read_draft
from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.gguf.header import read_header
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.validate import ENGINES, check_draft, require_runnable
from dflash_gguf.validate.features import FEATURES as ENGINE_FEATURES
from dflash_gguf.validate.findings import OURS
from dflash_gguf.validate.kinds import DFlashDraft
from dflash_gguf.validate.manual import rules_page
from dflash_gguf.validate.rules import RULES
from support.defects import DEFECTS, PATTERN, PLAIN, TOKENS, WINDOW, Defect
from support.drafts import FEATURES
from support.gguf_edit import draft_gguf
from support.targets import write_target

DOCS = Path(__file__).parents[2] / "docs"


def complaints(report):
    return [(f.code, f.message) for f in report.findings if f.severity != "info"]


@pytest.mark.parametrize("defect", DEFECTS, ids=str)
def test_rule_names_its_defect(defect, tmp_path):
    draft, target = defect.write(tmp_path)
    report = check_draft(draft, target)
    messages = [finding.message for finding in report.findings if finding.code == defect.code]
    assert any(defect.says in message for message in messages), report.findings
    assert RULES[defect.code].severity != "error" or not report.ok

    files = DFlashDraft(read_draft(read_header(draft))), read_target(target)
    if report.engines["dflash-gguf"] == "refused":
        with pytest.raises(DFlashError, match=r"draft\.gguf: .*\([A-Z]\d{3}\)"):
            require_runnable(*files)
    else:
        require_runnable(*files)


def test_every_rule_of_a_file_or_pair_has_a_failing_case():
    # P010 always speaks. Those that need libllama, and the other groups, have tests of their own.
    elsewhere = {"P010", "P016", "P017", "P019", "P020", "P021", "P022", "P024", "P025"}
    elsewhere |= {"P026", "P027"}
    assert {code for code in RULES if code[0] in "FCP"} - {d.code for d in DEFECTS} == elsewhere


@pytest.mark.parametrize("dialect", DIALECTS)
def test_sound_drafts_pass_every_rule(dialect, target, tmp_path):
    for feature in FEATURES.keys() - {"last_layer"}:
        draft = draft_gguf(target, feature, dialect).write(tmp_path / "draft.gguf")
        report = check_draft(draft, target, engine="dflash-gguf", strict=True)
        assert (feature, complaints(report), report.dialect) == (feature, [], dialect)
        assert report.ok


@pytest.mark.parametrize(
    "sound",
    [
        Defect("", "uniform arrays", lambda g: g.key(".attention.head_count", [4, 4])),
        Defect(
            "", "same sliding base", lambda g: g.key(".rope.freq_base_swa", 1e3), spec="all_sliding"
        ),
        Defect("", "unused sliding base", lambda g: g.key(".rope.freq_base_swa", 5.0)),
        Defect("", "unused window", lambda g: g.key(WINDOW, 4).key(PATTERN, [False] * 2)),
        Defect("", "padding", lambda g: g.key(TOKENS, [*g.entries[TOKENS].value[:-1], "[PAD511]"])),
        Defect(
            "",
            "squeezed row",
            lambda g: g.tensor("conf_proj.weight", (96,)),
            spec="dspark_confidence",
        ),
        Defect(
            "", "sections", spec=replace(PLAIN, rope_sections=(16, 0, 0, 0)), architecture="qwen35"
        ),
        Defect(
            "", "Gemma's scale", spec=replace(PLAIN, embedding_scale=8.0), architecture="gemma4"
        ),
    ],
    ids=str,
)
def test_near_misses_pass(sound, tmp_path):
    assert complaints(check_draft(*sound.write(tmp_path))) == []


def test_fingerprint_survives_quantisation_and_splitting(target, tmp_path):
    draft = draft_gguf(target).write(tmp_path / "draft.gguf")
    assert check_draft(
        draft, write_target(tmp_path / "q.gguf", type=Type.Q4_0, splits=3), strict=True
    ).ok
    other = write_target(tmp_path / "other.gguf", seed=1)
    assert [code for code, _ in complaints(check_draft(draft, other))] == ["P015"]


@pytest.mark.parametrize(
    ("feature", "dialect", "edit", "mode", "says"),
    [
        ("plain", "llama.cpp", None, "shared", "embedding and head saves 256.0 KiB"),
        ("own_head", "llama.cpp", None, "mixed", "embedding saves 128.0 KiB"),
        ("own_embedding", "ik", None, "mixed", "head saves 128.0 KiB"),
        ("own_embedding_and_head", "llama.cpp", None, "self-contained", "take 256.0 KiB"),
        ("plain", "ik", ("token_embd.weight", (512, 64)), "self-contained", "take 128.0 KiB"),
        ("own_embedding", "ik", ("output_extra.weight", (512, 64)), "self-contained", "take 256"),
        ("plain", "llama.cpp", ("output.weight", (512, 32)), "invalid", None),
    ],
)
def test_io_mode(feature, dialect, edit, mode, says, target, tmp_path):
    file = draft_gguf(target, feature, dialect)
    draft = (file.tensor(*edit) if edit else file).write(tmp_path / "draft.gguf")
    report = check_draft(draft, target, select="P010")
    assert report.io_mode == mode
    assert [says in finding.message for finding in report.findings] == ([True] if says else [])


def test_one_run_reports_every_fault(target, tmp_path):
    file = draft_gguf(target).drop("blk.0.attn_norm.weight", "tokenizer.ggml.mask_token_id")
    file.key(".block_size", "8").key(".target_layers", [1, 9], "INT32").tensor("stray", (4,))
    report = check_draft(file.write(tmp_path / "draft.gguf"), target)
    assert [code for code, _ in complaints(report)] == ["C003", "F005", "F009", "F017", "P005"]


def test_a_file_without_tensors_fails(target, tmp_path):
    file = draft_gguf(target, dialect="ik")
    report = check_draft(file.drop(*file.tensors).write(tmp_path / "draft.gguf"))
    assert len(report.failures) == 25
    assert set(report.engines.values()) == {"refused"}


def test_header_only_reads_no_weights(target, tmp_path, monkeypatch):
    draft = draft_gguf(target, "reduced_vocabulary").write(tmp_path / "draft.gguf")
    monkeypatch.setattr("dflash_gguf.formats.gguf.weights.read_bytes", pytest.fail)
    assert check_draft(draft, target, header_only=True).ok


def feature_table():
    """The table in docs/dialects.md."""
    engines = [engine for engine in ENGINES if engine != OURS]
    rows = [["A draft with", *engines], ["---"] * (len(engines) + 1)]
    for feature in ENGINE_FEATURES:
        cells = {**feature.degraded, **dict.fromkeys(feature.refused, "**refused**")}
        rows.append([feature.name, *(cells.get(engine, "") for engine in engines)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_generated_docs_are_current():
    assert (DOCS / "rules.md").read_text() == rules_page()
    assert feature_table() in (DOCS / "dialects.md").read_text()
