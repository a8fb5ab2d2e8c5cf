"""Our kernels run where they work, and ggml's take over where they do not."""

from unittest import mock

import pytest
from gguf import GGMLQuantizationType as Type

import dflash_gguf as dg
from dflash_gguf.cython_ext import compute, kernels, single_op
from dflash_gguf.runtime import self_check, system
from dflash_gguf.runtime.engine import scheduler_of
from support.checkpoints import refused
from support.native import every_set, needs_our_kernels
from support.scripts import some_tokens


@pytest.fixture(autouse=True)
def unchecked():
    checks = self_check._multiplies_rightly, self_check._attends_rightly
    [check.cache_clear() for check in checks]
    yield
    [check.cache_clear() for check in checks]


def uses_ours(engine):
    return scheduler_of(engine).target.compute.kernels is not None


def text(engine):
    return engine.generate(some_tokens(9), max_tokens=20, width=4).tokens


@needs_our_kernels
def test_ours_are_the_default(open_engine):
    assert uses_ours(open_engine())
    assert uses_ours(open_engine(devices=["CPU"], gpu_layers=0))
    assert not uses_ours(open_engine(kernels="ggml"))


@pytest.mark.filterwarnings("error")
def test_on_a_cpu_without_a_fast_set_ggmls_run(open_engine):
    with mock.patch.object(kernels, "instruction_sets", return_value=["generic"]):
        engine = open_engine()
    assert not uses_ours(engine)
    assert text(engine) == text(open_engine(kernels="ggml"))


@needs_our_kernels
@pytest.mark.parametrize(("error", "taken"), [(1.01, True), (float("nan"), True), (1.0, False)])
def test_after_a_failed_self_check_ggmls_run(error, taken, open_engine):
    def faulty(on, *operands, multiply=single_op.multiply):
        product, _ = multiply(on, *operands)
        return (
            (product, True) if on.kernels.instruction_set == "generic" else (product * error, taken)
        )

    with (
        mock.patch.object(single_op, "multiply", faulty),
        pytest.warns(dg.DFlashWarning, match="self-check"),
    ):
        engine = open_engine()
    assert not uses_ours(engine)
    assert text(engine) == text(open_engine(kernels="ggml"))


@needs_our_kernels
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "qwen35"])
def test_threads_do_not_change_the_text(architecture, open_engine):
    assert text(open_engine(architecture, threads=3)) == text(open_engine(architecture))


@every_set
@pytest.mark.filterwarnings("error")
def test_a_set_can_be_named_and_passes_its_check_for_every_type(isa, open_engine):
    assert self_check.choose_instruction_set(isa, [t for t in Type if kernels.packs(t)]) == isa
    engine = open_engine(kernels=isa)
    assert scheduler_of(engine).target.compute.kernels.instruction_set == isa
    assert text(engine) == text(open_engine())


def test_a_set_that_this_cpu_lacks_is_refused(open_engine):
    with refused("^kernels: this CPU does not have"):
        open_engine(kernels="avx2" if "neon" in kernels.instruction_sets() else "neon")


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
