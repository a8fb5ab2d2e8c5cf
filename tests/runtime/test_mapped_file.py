import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.runtime import mapped_file
from dflash_gguf.runtime.mapped_file import MappedFile
from support.checkpoints import refused

SIZE = 3_000_001


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(np.random.default_rng(0).bytes(SIZE))
    return path


def invert(path, offset, count=1):
    """In place, with the times put back."""
    status = path.stat()
    with path.open("r+b") as file:
        old = os.pread(file.fileno(), count, offset)
        os.pwrite(file.fileno(), bytes(byte ^ 255 for byte in old), offset)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_an_engine_goes_on_while_the_bytes_are_the_same(files, tmp_path):
    copies = [Path(shutil.copy(file, tmp_path)) for file in files]
    with dg.Engine(*copies, threads=1) as engine:
        truth = engine.generate("Hi", max_tokens=4).tokens
        for harmless in (
            Path.touch,
            lambda p: p.chmod(0o600),
            lambda p: p.write_bytes(p.read_bytes()),
        ):
            for copy in copies:
                harmless(copy)
            assert engine.generate("Hi", max_tokens=4).tokens == truth
        invert(copies[0], copies[0].stat().st_size // 2)
        with refused("it has changed"):
            engine.generate("Hi", max_tokens=4)


@pytest.mark.parametrize("offset", [0, SIZE // 3, SIZE - 1])
def test_one_byte_is_noticed_though_size_and_time_are_put_back(path, offset):
    file = MappedFile(path)
    invert(path, offset)
    for _ in range(2):
        with refused("it has changed"):
            file.require_unchanged()


def test_a_touch_costs_one_reading(path):
    file = MappedFile(path)
    path.touch()
    file.require_unchanged()
    with mock.patch("os.pread", side_effect=AssertionError):
        file.require_unchanged()


def test_a_file_larger_than_memory_goes_by_its_time(path, monkeypatch):
    monkeypatch.setattr(mapped_file.psutil, "virtual_memory", lambda: mock.Mock(total=SIZE - 1))
    with mock.patch("os.pread", side_effect=AssertionError):
        file = MappedFile(path)
        path.chmod(0o600)
        file.require_unchanged()
        os.utime(path, (0, 0))
        with refused("it has changed"):
            file.require_unchanged()
