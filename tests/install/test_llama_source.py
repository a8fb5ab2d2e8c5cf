"""The build takes llama.cpp from the pinned archive, and from no other."""

import ctypes
import os
import subprocess
import sys
import tarfile

import pytest

from dflash_gguf.cython_ext import LIBLLAMA, LLAMA_CPP_COMMIT
from support.docs import ROOT


@pytest.mark.parametrize(("name", "cause"), [("other.tar.gz", "SHA-256"), ("none", "No such file")])
def test_a_wrong_local_copy_is_refused_and_not_unpacked(tmp_path, name, cause):
    with tarfile.open(tmp_path / "other.tar.gz", "w:gz") as archive:
        archive.add(ROOT / "LICENSE", "llama_cpp_python-0.3.38/LICENSE")
    env = os.environ | {"DFLASH_GGUF_LLAMA_ARCHIVE": str(tmp_path / name)}
    command = [sys.executable, ROOT / "build_support" / "llama_source.py", tmp_path / "out"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr
    assert not list((tmp_path / "out").iterdir())


def test_the_commit_that_we_show_is_the_one_built_in():
    commit = ctypes.CDLL(str(LIBLLAMA)).ggml_commit
    commit.restype = ctypes.c_char_p
    assert commit().decode() == LLAMA_CPP_COMMIT
