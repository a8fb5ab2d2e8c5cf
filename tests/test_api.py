"""What a program sees of the package."""

import subprocess
import sys
from typing import get_args

import pytest

import dflash_gguf as dg
from dflash_gguf.convert import conversion, types
from dflash_gguf.formats.draft.dialects import DIALECTS
from dflash_gguf.runtime import options
from dflash_gguf.validate import ENGINES, findings
from support.commands import invoke

GENERATE = """
import sys
import dflash_gguf as dg
{}
with dg.Engine(*sys.argv[1:], threads=1) as engine:
    {}
    engine.generate("Hi", max_tokens=8)
    dg.Target(sys.argv[1], threads=1).close()
"""


def test_the_version_is_the_commands():
    assert invoke("--version").stdout.split()[:2] == ["dflash-gguf", dg.__version__]


@pytest.mark.parametrize(
    ("literal", "choices"),
    [
        (types.WeightType, types.RECIPES),
        (conversion.DialectName, set(DIALECTS) & set(ENGINES)),
        (findings.EngineName, ENGINES),
        (options.CacheType, options.CACHE_TYPES),
    ],
)
def test_a_literal_lists_every_choice(literal, choices):
    assert set(get_args(literal)) == set(choices)


@pytest.mark.parametrize(
    "places",
    [("import llama_cpp", ""), ("dg.Engine; import llama_cpp", ""), ("", "import llama_cpp")],
)
def test_importing_llama_cpp_brings_no_logs(places, files):
    command = [sys.executable, "-c", GENERATE.format(*places), *files]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
