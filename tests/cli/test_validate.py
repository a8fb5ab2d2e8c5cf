import hashlib
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import dflash_gguf as dg
from dflash_gguf.cli.main import main
from support.defects import TOKENS, Defect
from support.drafts import write_checkpoint
from support.gguf_edit import Gguf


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


@pytest.mark.parametrize("flags", ["--engine ik --engine llama.cpp", "--engine llama.cpp,ik"])
def test_every_engine_that_is_named_counts(flags, pair):
    assert validate(pair[0], "--engine", "llama.cpp").exit_code == 0
    assert validate(pair[0], *flags.split()).exit_code == 1


def test_a_static_pass_says_what_it_cannot_see(files, tmp_path):
    source = write_checkpoint(tmp_path / "draft")
    draft = dg.convert_model(source, files[0], tmp_path)
    for flags, unseen in (([], ["--source", "--probe"]), (["--source", source], ["--probe"])):
        lines = validate(draft, "--target", files[0], *flags).stdout.splitlines()
        assert [line.split()[1] for line in lines if line.startswith("Only ")] == unseen


def test_one_failure_among_several_drafts_fails(files, tmp_path):
    broken = Gguf.read(files[1]).drop("fc.weight").write(tmp_path / "broken.gguf")
    result = validate(files[1], broken, "--json")
    drafts = {draft["draft"]: draft["ok"] for draft in json.loads(result.stdout)["drafts"]}
    assert (result.exit_code, drafts) == (1, {str(files[1]): True, str(broken): False})
    assert validate(files[1], broken).stdout.splitlines()[-1].startswith("failed: 1 error")


def test_markdown_is_a_model_cards_table_and_commands(files, tmp_path):
    draft = files[1]
    target = Gguf.read(files[0]).key("general.name", "Tiny 1B").write(tmp_path / "target.gguf")
    other = dg.convert_model(draft, target, tmp_path / "a|<b>.gguf", dialect="ik")
    card = validate(draft, other, "--target", target, "--markdown").stdout
    header, _, *rows = (line.strip("| ").split(" | ") for line in card.splitlines()[:4])
    first, second = (dict(zip(header, row, strict=True)) for row in rows)
    assert first["SHA-256"] == f"`{hashlib.sha256(draft.read_bytes()).hexdigest()}`"
    assert (first["File"], first["llama.cpp"], first["ik"]) == ("`draft.gguf`", "ok", "refused")
    assert (second["File"], second["Checks"], second["ik"]) == (r"a\|\<b\>\.gguf", "passed", "ok")
    assert "llama-server -m Tiny-1B.gguf -md 'a|<b>.gguf' --spec-type dflash:n_max=7" in card
    assert "dflash-gguf run --target Tiny-1B.gguf --draft draft.gguf" in card
    assert str(tmp_path.parent) not in card


@pytest.mark.parametrize(
    ("path", "published"),
    [
        ("mine.gguf", "Tiny-1B"),
        ("tiny-1b-Q8_0.gguf", "tiny-1b-Q8_0"),
        (f"models--owner--repo/snapshots/{'0' * 40}/t.gguf", "owner/repo/t.gguf"),
    ],
)
def test_a_model_card_has_the_targets_published_name(path, published, files, tmp_path):
    (target := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    Gguf.read(files[0]).key("general.name", "Tiny 1B").write(target)
    assert f"against `{published}`" in validate(files[1], "-m", target, "--markdown").stdout


def test_a_model_card_lists_only_the_engines_that_its_files_are_for(files):
    def engines(*flags):
        card = validate(files[1], "-m", files[0], "--markdown", *flags).stdout
        return {name for name in ("llama.cpp", "ik", "buun", "lucebox") if f" {name} " in card}

    assert engines() == {"llama.cpp"}
    assert engines("--engine", "buun") == {"llama.cpp", "buun"}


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
