import subprocess
import sys

from dflash_gguf.cli.main import COMMANDS
from support.commands import invoke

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
