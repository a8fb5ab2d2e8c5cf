"""llama-cpp-python in the same process as we are, each on libraries of its own."""

import json
import os
import re
import subprocess
import sys

import pytest

import dflash_gguf as dg

BOTH = """
import json, sys
import dflash_gguf as dg
{}
llama = llama_cpp.Llama(sys.argv[1], n_threads=1, verbose=False)
with dg.Engine(*sys.argv[1:], threads=1) as engine:
    llama.eval(llama.tokenize(b"Hi"))
    print(json.dumps(engine.generate("Hi", max_tokens=8).text))
    llama.eval(llama.tokenize(b" there"))
llama.close()
"""


def owner(path):
    return next((name for name in ("llama_cpp", "dflash_gguf") if f"/{name}/" in path), None)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the log of glibc's loader")
@pytest.mark.parametrize("imports", ["import llama_cpp; dg.Engine", "dg.Engine; import llama_cpp"])
def test_no_symbol_of_one_is_bound_to_the_other(imports, files, tmp_path):
    env = os.environ | {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": str(tmp_path / "log")}
    command = [sys.executable, "-c", BOTH.format(imports), *files]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    with dg.Engine(*files, threads=1) as engine:
        assert json.loads(done.stdout) == engine.generate("Hi", max_tokens=8).text
    log = "".join(path.read_text() for path in tmp_path.glob("log.*"))
    bound = re.findall(r"binding file (.+) \[0\] to (.+) \[0\]", log)
    pairs = {(owner(user), owner(provider)) for user, provider in set(bound)}
    assert {pair for pair in pairs if all(pair)} == {("llama_cpp",) * 2, ("dflash_gguf",) * 2}
