"""A build with DFLASH_GGUF_RUNTIME=0, run where none of the runtime's packages can be imported."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from packaging.requirements import Requirement

import dflash_gguf as dg
from dflash_gguf.convert import numpy_quantize
from dflash_gguf.cython_ext import quantize
from support.docs import ROOT
from support.drafts import write_checkpoint

ABSENT = "llama_cpp fastapi jinja2 llguidance prompt_toolkit psutil pydantic uvicorn torch"
MAIN = "from dflash_gguf.cli.main import main; main()"
BUILD = "import sys, scikit_build_core.build as build; build.build_wheel(sys.argv[1])"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("light")
    no_compiler = os.environ | {"DFLASH_GGUF_RUNTIME": "0", "CC": "false", "CXX": "false"}
    subprocess.run([sys.executable, "-c", BUILD, folder], cwd=ROOT, env=no_compiler, check=True)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    shutil.unpack_archive(wheel, folder / "lib", "zip")
    return folder / "lib"


@pytest.fixture(scope="module")
def light(installed):
    def run(*arguments, program=MAIN):
        start = f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))\n{program}"
        command = [sys.executable, "-c", start, *map(str, arguments)]
        return subprocess.run(command, cwd=installed, capture_output=True, text=True)

    return run


def test_it_holds_every_package_and_asks_for_none_of_the_runtimes(installed):
    packages = {path.parent.name for path in (installed / "dflash_gguf").glob("*/__init__.py")}
    assert packages == {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"api"}
    (found,) = distributions(path=[str(installed)])
    required = {Requirement(line).name for line in found.requires if "extra" not in line}
    assert "gguf" in required
    assert not required & set(ABSENT.split())


def test_it_converts_to_the_same_bytes_then_validates_and_inspects(light, files, tmp_path):
    source, target, types = write_checkpoint(tmp_path / "draft"), files[0], numpy_quantize.TYPES
    done = light("convert", source, "--target", target, "--type", ",".join(types), "-o", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    written = [tmp_path / f"draft-{type}.gguf" for type in types]
    for type, path in zip(types, written, strict=True):
        full = dg.convert_model(source, target, tmp_path / f"{type}.gguf", type=type)
        assert path.read_bytes() == full.read_bytes()
    assert json.loads(light("validate", *written, "--target", target, "--json").stdout)["ok"]
    assert light("validate", written[0], "--source", source, "--markdown").returncode == 0
    assert json.loads(light("inspect", target, "--json").stdout)["role"] == "target"


@pytest.mark.parametrize(
    "line",
    ["run -m t.gguf Hi", "demo", "convert x --type q4_0", "validate d.gguf -m t.gguf --probe"],
)
def test_the_rest_says_how_to_get_the_runtime(line, light):
    done = light(*line.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "without that variable" in done.stderr


def test_help_the_version_and_the_library_say_so_too(light):
    assert "serve" in light("--help").stdout
    assert "has no runtime" in light("--version").stdout
    program = "import dflash_gguf as dg; dg.convert_model, dg.validate_draft; dg.Engine"
    assert "NoRuntime: runtime: " in light(program=program).stderr.splitlines()[-1]


@pytest.mark.parametrize("source", [Type.F32, Type.F16, Type.BF16, Type.Q8_0], ids=str)
@pytest.mark.parametrize("wanted", numpy_quantize.TYPES)
@pytest.mark.parametrize("scale", [1, 0.37])
def test_numpy_gives_the_native_bytes_at_every_magnitude(source, wanted, scale):
    rng = np.random.default_rng(0)
    sizes = 10.0 ** np.arange(-46, 4, 0.25)[:, None]
    values = (rng.normal(size=(len(sizes), 256)) * sizes).astype(np.float32)
    values[-1] = np.resize([127, *np.arange(-15.5, 15)], 256)
    with np.errstate(all="ignore"):
        rows = gguf.quantize(values, source).view(np.uint8)
    arguments = rows, source, Type[wanted.upper()], 256, 65504, scale
    assert numpy_quantize.recode(*arguments).tobytes() == quantize.recode(*arguments).tobytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -11.0])
def test_numpy_finds_a_value_out_of_range(bad):
    rows = np.float32([[*[1] * 31, bad]]).view(np.uint8)
    with pytest.raises(OverflowError):
        numpy_quantize.recode(rows, Type.F32, Type.Q8_0, 32, 10)
