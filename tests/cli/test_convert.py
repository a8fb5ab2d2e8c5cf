import shlex
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from click.testing import CliRunner

from dflash_gguf.cli.main import main
from support.checkpoints import edit_config, edit_tensors
from support.commands import assert_one_error, invoke
from support.drafts import write_checkpoint
from support.sound import open_draft
from support.targets import write_target

TARGET = "my target; $x.gguf"
SERVER = ["llama-server", "-m", TARGET, "-md", "./-d.gguf", "--spec-type"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_target(tmp_path / TARGET)


def convert(*arguments):
    return CliRunner().invoke(main, ["convert", "draft", "--target", TARGET, *arguments])


@pytest.mark.parametrize(
    ("case", "flags", "command"),
    [
        ("plain", [], [*SERVER, "draft-dflash", "--spec-draft-n-max", "7"]),
        ("lilicorr", [], [*SERVER, "draft-lilicorr", "--spec-draft-n-max", "7"]),
        ("dspark", [], [*SERVER, "draft-dspark", "--spec-draft-n-max", "8"]),
        ("dspark", ["--dialect", "ik"], [*SERVER, "dspark:n_max=8"]),
        ("plain", ["--dialect", "buun"], [*SERVER, "dflash"]),
        ("plain", ["--dialect", "lucebox"], ["dflash-gguf", "run", "--target", TARGET]),
        ("biases", ["--allow-unsupported"], ["dflash-gguf", "run", "--target", TARGET, "--draft"]),
    ],
)
def test_it_ends_with_the_command_that_runs_the_file(case, flags, command):
    write_checkpoint("draft", case)
    result = convert("--output=-d.gguf", *flags)
    assert result.exit_code == 0
    assert shlex.split(result.stdout.splitlines()[-1])[: len(command)] == command
    ours = ["dflash-gguf", "run", "--target", TARGET, "--draft", "./-d.gguf"]
    assert shlex.split(result.stdout.splitlines()[2])[:6] == ours


def test_lucebox_gets_its_command_for_a_target_that_it_starts_on():
    write_target(Path(TARGET), "gemma4")
    write_checkpoint("draft")
    last_line = convert("-o", "d.gguf", "--dialect", "lucebox").stdout.splitlines()[-1]
    assert shlex.split(last_line) == ["dflash_server", TARGET, "--draft", "d.gguf"]


def test_one_command_writes_each_type_in_each_dialect():
    write_checkpoint("draft")
    types, dialects = ["bf16", "q8_0", "q6_k", "q4_0"], {"llama.cpp": "draft", "ik": "draft-ik"}
    flags = ["--type", "bf16,Q8_0", "--type", "q6_k, q4_0,bf16", "--dialect", "llama.cpp,ik"]
    result = convert(*flags, "-o", "kit")
    assert (result.exit_code, len(list(Path("kit").iterdir()))) == (0, 8)
    assert [result.stdout.count(part) for part in ("Wrote ", "llama-server", " run ")] == [8, 2, 1]
    for (dialect, name), type in product(dialects.items(), types):
        convert("--type", type, "--dialect", dialect, "-o", "alone.gguf", "--force")
        assert Path(f"kit/{name}-{type}.gguf").read_bytes() == Path("alone.gguf").read_bytes()


@pytest.mark.parametrize(
    ("case", "flags", "cause"),
    [
        ("plain", "--type f16,q8_0", "draft-q8_0.gguf: it already exists"),
        ("plain", "--type f16,bf16 -o one.gguf", "there are 2 to write"),
        ("lilicorr", "--type f16 --dialect llama.cpp,ik", "ik"),
    ],
)
def test_if_one_file_is_refused_none_is_written(case, flags, cause):
    write_checkpoint("draft", case)
    Path("draft-q8_0.gguf").write_text("mine")
    before = set(Path().iterdir())
    assert_one_error(convert(*flags.split()), cause)
    assert set(Path().iterdir()) == before


def test_files_that_were_written_before_a_failure_are_named():
    edit_tensors(write_checkpoint("draft"), lambda t: t | {"fc.weight": t["fc.weight"] * 1e9})
    result = convert("--type", "bf16,f16", "-o", "kit")
    assert (result.exit_code, "overflows F16" in result.stderr) == (2, True)
    assert [line.split()[1] for line in result.stdout.splitlines()] == ["kit/draft-bf16.gguf"]


def test_flags_reach_the_file():
    write_checkpoint("draft")
    flags = ["--type", "BF16", "--io", "self-contained", "--mask-token-id", "3"]
    assert convert(*flags, "--target-layers", "[1, 2]", "-o", "new/").exit_code == 0
    draft = open_draft("new/draft-bf16.gguf")
    assert (draft.spec.mask_token_id, draft.spec.target_layer_ids) == (3, (1, 2))
    assert (draft.spec.own_head, draft.tensors["fc"].type.name) == (True, "BF16")


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--target-layers", "one"], "not a list"), ([], "error: draft-q8_0.gguf: it already exists")],
)
def test_unusable_input_exits_with_2(flags, message):
    write_checkpoint("draft")
    Path("draft-q8_0.gguf").touch()
    result = convert(*flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_text_from_the_checkpoint_cannot_drive_the_terminal():
    write_checkpoint("draft")
    edit_tensors(
        Path("draft"), lambda t: t | {"layers.7.mlp.up_proj.weight\x1b[2J": t["fc.weight"]}
    )
    assert r"weight\x1b[2J is left over" in convert().stderr
    edit_config(write_checkpoint("draft"), **{"\x1b[2Jkey": 1})
    assert r"warning: draft/config.json: unknown keys were ignored: \x1b[2Jkey" in convert().stderr


def test_a_local_conversion_imports_nothing_heavy():
    write_checkpoint("draft")
    command = ["-X", "importtime", "-m", "dflash_gguf.cli", "convert", "draft", "--target", TARGET]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub", "llama_cpp"}


def test_the_advice_on_an_unknown_key_can_be_followed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    edit_config(write_checkpoint(tmp_path / "draft"), dflash_config={"residual_gain": 2})
    assert_one_error(convert(), "dflash_config.residual_gain")
    for command in (["run", "Hi", "--draft", "draft"], ["validate", "draft"]):
        result = invoke(*command, "--target", TARGET)
        assert (result.exit_code, "--allow-unknown-keys" in result.stderr) == (2, True)
    advised = shlex.split(result.stderr.split("`")[1])[1:]
    result = invoke(*advised, "--allow-unknown-keys")
    assert (result.exit_code, "residual_gain" in result.stderr) == (0, True)
    result = invoke("validate", "draft-q8_0.gguf", "--target", TARGET, "--source", "draft")
    assert (result.exit_code, "residual_gain" in result.stderr) == (0, True)
