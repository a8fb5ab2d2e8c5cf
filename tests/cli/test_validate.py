import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from dflash_gguf.cli.main import main
from support.defects import TOKENS, Defect


def validate(*arguments):
    return CliRunner().invoke(main, ["validate", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def pair(tmp_path):
    return Defect("", "sound").write(tmp_path)


def test_sound_pair(pair):
    result = validate(pair[0], "--target", pair[1], "--context", 100)
    assert result.exit_code == 0
    for part in ("shared IO", "f5e6915c2", "Memory at 100 tokens", "passed: 0 errors, 0 warnings"):
        assert part in result.stdout


def test_json_and_exit_status(pair):
    result = validate(pair[0], "--target", pair[1], "--engine", "ik", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert (report["ok"], report["dialect"], report["io_mode"]) == (False, "llama.cpp", "shared")
    assert list(report["findings"][0]) == ["code", "severity", "message", "fix"]
    assert (report["engines"]["ik"], report["engines"]["llama.cpp"]) == ("refused", "ok")
    assert report["memory"]["bytes"]["draft weights"] > 0


def test_strict_select_and_ignore(tmp_path):
    draft, _ = Defect("", "", lambda g: g.drop(".block_size")).write(tmp_path)
    runs = ([], ["--strict"], ["--strict", "--ignore", "F007"], ["--strict", "--select", "C,P"])
    assert [validate(draft, *flags).exit_code for flags in runs] == [0, 1, 0, 0]


def test_explain_needs_no_file():
    result = validate("--explain", "c002")
    assert result.exit_code == 0
    assert result.stdout.startswith("C002 uneven-rope (error)")
    assert validate("--explain", "X1").exit_code == 2


def test_unusable_input_is_one_error(pair, tmp_path):
    draft, target = pair
    for arguments, cause in (
        ([target, "--target", draft], "swapped"),
        ([draft, "--target", draft], "Give the model that it was trained for"),
        ([tmp_path / "absent.gguf"], "no such file"),
        ([draft, "--source", tmp_path], "config.json"),
    ):
        result = validate(*arguments)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert cause in result.stderr


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_text_of_a_file_stays_text(flags, tmp_path):
    def edit(file):
        file.key(TOKENS, [*file.entries[TOKENS].value[:-1], "\x1b[2J\udcff"])
        return file.tensor("\x1b]0;x\x07[bold]\udcff", (4,))

    draft, target = Defect("", "", edit).write(tmp_path)
    result = validate(draft, "--target", target, *flags)
    assert "[bold]" in result.stdout
    assert "\x1b" not in result.stdout


def test_many_findings_of_one_rule_are_folded(tmp_path):
    draft, _ = Defect("", "", lambda g: g.key(".block_count", 40)).write(tmp_path)
    output = validate(draft).stdout
    assert "more, which --json lists" in output
    assert output.count("\n") < 80


def test_starts_without_torch_or_libllama(pair):
    command = [sys.executable, "-X", "importtime", "-m", "dflash_gguf.cli"]
    for arguments in (["validate", pair[0], "--target", pair[1]], ["inspect", pair[0]]):
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "gguf" in imported
        assert not imported & {"torch", "llama_cpp", "dflash_gguf.cython_ext", "huggingface_hub"}
