import pytest

from dflash_gguf import DFlashError, validate_draft
from dflash_gguf.validate.rules import RULES, probe
from support.gguf_edit import draft_gguf
from support.targets import write_target


@pytest.fixture
def flawed(target, tmp_path):
    file = draft_gguf(target).drop(".block_size", "blk.0.attn_norm.weight")
    return file.write(tmp_path / "draft.gguf")


@pytest.mark.parametrize(
    ("options", "codes", "ok"),
    [
        ({}, ["C003", "F007", "P010"], False),
        ({"select": "F,p01"}, ["F007", "P010"], True),
        ({"select": ["missing-norm"]}, ["C003"], False),
        ({"ignore": "C003"}, ["F007", "P010"], True),
        ({"ignore": ["C"], "strict": True}, ["F007", "P010"], False),
        ({"select": "C,F", "ignore": "C"}, ["F007"], True),
    ],
)
def test_filters_change_findings_but_not_verdicts(options, codes, ok, flawed, target):
    report = validate_draft(flawed, target, **options)
    assert ([finding.code for finding in report.findings], report.ok) == (codes, ok)
    assert report.engines["llama.cpp"] == "refused"


def test_unknown_rule_is_refused(flawed):
    with pytest.raises(DFlashError, match="Z9: no such rule"):
        validate_draft(flawed, ignore="Z9")


def test_added_findings_are_filtered_and_get_the_file_names(target, tmp_path):
    draft = draft_gguf(target).write(tmp_path / "{target} $x.gguf")
    found = [probe.NO_ACCEPTANCE.finding("seen"), probe.F16_RANGE.finding("seen")]
    report = validate_draft(draft, select="L", ignore="L004").with_findings(found)
    (finding,) = report.findings
    assert not report.ok
    assert f"validate '{draft}' --target TARGET --source CHECKPOINT" in finding.fix


def test_names_are_unique():
    assert len({rule.name for rule in RULES.values()}) == len(RULES)


def test_memory_is_itemised(target, tmp_path):
    draft = draft_gguf(target, "sliding_and_full").write(tmp_path / "draft.gguf")
    row = 2 * 2 * 32 * 2  # K and V, two heads of 32, f16.
    dense = validate_draft(draft, target, context=1000).memory
    assert dense.items["target K/V cache"] == 4 * 1000 * row
    assert dense.items["draft K/V cache"] == 2 * 1000 * row
    assert 0.95 < dense.items["target weights"] / target.stat().st_size < 1

    hybrid = write_target(tmp_path / "hybrid.gguf", "qwen35")
    items = validate_draft(draft, hybrid, context=1000).memory.items
    assert items["target K/V cache"] == 2 * 1000 * row
    state = 4 * 32 * 32 + 3 * (4 + 2 * 2) * 32
    assert items["target recurrent state and snapshots"] == 2 * state * 4 * (1 + 15)
    # As in `run`, a draft sees only the latest 4096 tokens.
    usual, long = (validate_draft(draft, target, context=n).memory.items for n in (4096, 32768))
    assert long["draft K/V cache"] == usual["draft K/V cache"]
