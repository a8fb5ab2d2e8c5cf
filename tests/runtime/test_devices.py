"""Our kernels run where they work, and ggml's take over where they do not."""

from unittest import mock

import pytest

import dflash_gguf as dg
from dflash_gguf.cython_ext import compute, kernels, single_op
from dflash_gguf.runtime import devices, system
from dflash_gguf.runtime.engine import scheduler_of
from support.checkpoints import refused
from support.native import needs_avx2
from support.scripts import some_tokens


@pytest.fixture(autouse=True)
def unchecked():
    devices.own_kernels_work.cache_clear()
    yield
    devices.own_kernels_work.cache_clear()


def uses_ours(engine):
    return scheduler_of(engine).target.compute.kernels is not None


def text(engine):
    return engine.generate(some_tokens(9), max_tokens=20, width=4).tokens


@needs_avx2
def test_ours_are_the_default(open_engine):
    assert uses_ours(open_engine())
    assert uses_ours(open_engine(devices=["CPU"], gpu_layers=0))
    assert not uses_ours(open_engine(kernels="ggml"))


@pytest.mark.filterwarnings("error")
def test_without_avx2_ggmls_run(open_engine):
    with mock.patch.object(kernels, "cpu_supported", return_value=False):
        engine = open_engine()
    assert not uses_ours(engine)
    assert text(engine) == text(open_engine(kernels="ggml"))


@needs_avx2
@pytest.mark.parametrize(("error", "taken"), [(1.0, True), (float("nan"), True), (0.0, False)])
def test_after_a_failed_self_check_ggmls_run(error, taken, open_engine):
    def faulty(*operands, multiply=single_op.multiply):
        return multiply(*operands)[0] + error, taken

    with (
        mock.patch.object(single_op, "multiply", faulty),
        pytest.warns(dg.DFlashWarning, match="self-check"),
    ):
        engine = open_engine()
    assert not uses_ours(engine)
    assert text(engine) == text(open_engine(kernels="ggml"))


@needs_avx2
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "qwen35"])
def test_threads_do_not_change_the_text(architecture, open_engine):
    assert text(open_engine(architecture, threads=3)) == text(open_engine(architecture))


def test_layers_need_a_device(open_engine):
    with mock.patch.object(compute, "device_names", return_value=[]), refused("CMAKE_ARGS"):
        open_engine(gpu_layers=4)


def test_rpc_needs_a_build_that_has_it(open_engine):
    with mock.patch.object(compute, "supports_rpc", return_value=False), refused("GGML_RPC=ON"):
        open_engine(rpc=["127.0.0.1:1"])


@pytest.mark.parametrize(
    ("quota", "threads"), [("", 4), ("max 100000", 4), ("250000 100000", 2), ("1 9", 1)]
)
def test_default_threads_count_cores_within_the_quota(quota, threads, monkeypatch):
    files = {
        f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"core {cpu % 4}"
        for cpu in range(8)
    }
    monkeypatch.setattr(system, "_read", lambda path: files.get(path, quota))
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert system.default_threads() == threads
