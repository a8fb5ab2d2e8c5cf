import os
import subprocess
import sys
from pathlib import Path

import pytest

from dflash_gguf.cli.main import COMMANDS, main
from support.commands import PROGRAM, invoke

LIGHT_WORK = """
import sys
import dflash_gguf as dg
from dflash_gguf.cli.main import COMMANDS, main

target, draft = sys.argv[1:]
helps = [["--help"], *([name, "--help"] for name in COMMANDS)]
for arguments in (*helps, ["inspect", draft], ["validate", draft, "--target", target]):
    assert not main(arguments, standalone_mode=False)
assert dg.validate_draft(draft, target).ok
print(*sys.modules)
"""


def test_help_inspect_and_static_validate_load_nothing_heavy(files):
    command = [sys.executable, "-c", LIGHT_WORK, *files]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    modules = set(output.splitlines()[-1].split())
    assert {f"dflash_gguf.cli.{name}" for name in COMMANDS} <= modules
    assert not modules & {"torch", "dflash_gguf.cython_ext", "llama_cpp", "matplotlib"}


def test_help_lists_every_command():
    listing = invoke("--help").stdout.partition("Commands:")[2]
    assert tuple(line.split()[0] for line in listing.strip().splitlines()) == COMMANDS


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
@pytest.mark.parametrize("command", ["--help", "inspect", "validate", "run"])
def test_a_full_disk_under_standard_output_is_one_error(command, files):
    target, draft = files
    arguments = ["--target", target, "--max-tokens", "2", "hi"] if command == "run" else [draft]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*PROGRAM, command, *arguments], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith("error: standard output: No space left")


def test_a_tilde_that_the_shell_left_is_the_home_folder(files, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (home / "prompt").write_text("hi")
    (home / "t.gguf").symlink_to(files[0])
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    target = "--target=~/t.gguf"
    for arguments in (
        ["convert", files[1], target, "--output=~/d.gguf"],
        ["validate", "~/d.gguf", target],
        ["run", target, "--draft=~/d.gguf", "--prompt-file=~/prompt", "--max-tokens=2"],
    ):
        assert invoke(*arguments).exit_code == 0
    assert list(tmp_path.iterdir()) == [home]


@pytest.mark.parametrize("name", COMMANDS)
def test_llama_cpps_short_flags_go_with_our_long_ones(name):
    short = {"--context": "-c", "--threads": "-t", "--gpu-layers": "-ngl"}
    short |= {"--parallel": "-np", "--max-tokens": "-n"}
    for option in main.get_command(None, name).params:
        assert all(short[flag] in option.opts for flag in option.opts if flag in short)


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("-c 512 -t 3 -ngl 99 -np 2 -n 7", [512, 3, 99, 2, 7]),
        ("-c 0 -t -1 -ngl all -np -1 -n -1", [None, None, None, 4, None]),
    ],
)
def test_short_flags_take_llama_cpps_values(line, values):
    flags = main.get_command(None, "serve").make_context("serve", ["-m", "x", *line.split()]).params
    names = "context", "threads", "gpu_layers", "parallel", "max_tokens"
    assert [flags[name] for name in names] == values


def test_an_unknown_flag_that_starts_like_a_short_one_is_explained():
    assert "lacks that flag" in invoke("run", "-m", "x", "-ctk", "q8_0").stderr
