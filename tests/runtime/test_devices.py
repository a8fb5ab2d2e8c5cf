"""Our kernels run where they work, and ggml's take over where they do not."""

from unittest import mock

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.cython_ext import compute, kernels, single_op
from dflash_gguf.formats.errors import NativeError
from dflash_gguf.formats.gguf.tensor_types import BLOCKS
from dflash_gguf.runtime import system
from dflash_gguf.runtime.loading import devices, self_check
from support.blocks import WEIGHT_TYPES
from support.checkpoints import refused
from support.engines import scheduler_of
from support.native import every_set, needs_our_kernels
from support.scripts import some_tokens
from support.targets import Q8_0


@pytest.fixture(autouse=True)
def unchecked():
    checks = self_check._check_products, self_check._check_attention, self_check._check_recurrence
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
@pytest.mark.parametrize(
    ("name", "is_wrong"),
    [
        ("attend", lambda operands: operands[-1] is None),
        ("attend", lambda operands: operands[-1] is not None),
        ("recur", lambda operands: True),
        ("multiply", lambda operands: len(operands) == 3),
    ],
    ids=["attention", "sinks", "recurrence", "experts"],
)
def test_the_self_check_covers_the_other_kernels(name, is_wrong, open_engine):
    sound = getattr(single_op, name)

    def faulty(on, *operands):
        result, taken = sound(on, *operands)
        return result * (1.01 if on.kernels and is_wrong(operands) else 1), taken

    with (
        mock.patch.object(single_op, name, faulty),
        pytest.warns(dg.DFlashWarning, match="self-check"),
    ):
        assert not uses_ours(open_engine())


@needs_our_kernels
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "qwen35"])
def test_threads_do_not_change_the_text(architecture, open_engine):
    assert text(open_engine(architecture, threads=3)) == text(open_engine(architecture))


@every_set
@pytest.mark.filterwarnings("error")
def test_a_set_can_be_named_and_passes_its_check_for_every_type(isa, open_engine):
    assert self_check.choose_instruction_set(isa, WEIGHT_TYPES) == isa
    engine = open_engine(kernels=isa)
    assert scheduler_of(engine).target.compute.kernels.instruction_set == isa
    assert text(engine) == text(open_engine())


def test_a_set_that_this_cpu_lacks_is_refused(open_engine):
    with refused("^kernels: this CPU does not have"):
        open_engine(kernels="avx2" if "neon" in kernels.instruction_sets() else "neon")


def test_without_a_device_all_layers_run_on_the_cpu(open_engine):
    with (
        mock.patch.object(compute, "device_names", return_value=[]),
        pytest.warns(dg.DFlashWarning, match="CMAKE_ARGS"),
    ):
        assert text(open_engine(gpu_layers=99)) == text(open_engine())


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
    monkeypatch.setattr(system, "read_setting", lambda path: files.get(path, ""))
    monkeypatch.setattr("dflash_gguf.formats.cgroups.read_setting", lambda _: quota)
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert system.default_threads() == threads


@pytest.mark.parametrize(
    ("efficient", "allowed", "threads"),
    [("4-9,11\n", range(12), 5), ("4-11\n", range(2, 6), 2), ("4-11\n", range(6, 9), 3)],
)
def test_default_threads_leave_out_efficiency_cores(efficient, allowed, threads, monkeypatch):
    files = {"/sys/devices/cpu_atom/cpus": efficient}
    monkeypatch.setattr(system, "read_setting", lambda path: files.get(path, ""))
    monkeypatch.setattr("dflash_gguf.formats.cgroups.read_setting", lambda _: "")
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: allowed, raising=False)
    assert system.default_threads() == threads


GPUS = {
    "CUDA0": ("CUDA", False, "0000:01:00.0"),
    "CUDA1": ("CUDA", False, "0000:02:00.0"),
    "ROCm0": ("ROCm", True, None),
    "Vulkan0": ("Vulkan", True, None),
    "Vulkan1": ("Vulkan", False, "0000:01:00.0"),
    "Vulkan2": ("Vulkan", False, None),
    "Vulkan3": ("Vulkan", False, None),
}


@pytest.mark.parametrize(
    ("present", "named", "used"),
    [
        (list(GPUS), [], ["CUDA0", "CUDA1", "Vulkan2", "Vulkan3"]),
        (["ROCm0", "Vulkan0"], [], ["ROCm0"]),
        (list(GPUS), ["Vulkan0", "Vulkan1"], ["Vulkan0", "Vulkan1"]),
    ],
)
def test_integrated_and_duplicate_gpus_are_used_only_by_name(present, named, used):
    with mock.patch.object(devices, "compute") as native:
        native.device_names.return_value, native.describe_device = present, GPUS.get
        devices.open_compute(devices.EngineConfig(devices=named), devices.Footprint())
    assert native.Compute.call_args.args[2] == used


@needs_our_kernels
def test_a_gpu_that_gets_no_layers_leaves_our_kernels_on(open_engine):
    with (
        mock.patch.object(compute, "device_names", return_value=["CUDA0"]),
        mock.patch.object(compute, "describe_device", GPUS.get),
    ):
        assert uses_ours(open_engine(gpu_layers=0))


@pytest.mark.parametrize(
    "said",
    [
        "allocating 4096.00 MiB on device 0: cudaMalloc failed: out of memory",
        "ggml_vulkan: Device memory allocation of size 1024 failed.",
        "alloc_tensor_range: failed to allocate Metal buffer of size 1024",
    ],
)
@pytest.mark.parametrize("step", ["Model", "Context"])
def test_a_full_gpu_names_the_option_for_layers(step, said, open_engine):
    with (
        mock.patch(f"dflash_gguf.runtime.target.model.{step}", side_effect=NativeError(said)),
        refused("memory ran out while.*--gpu-layers"),
    ):
        open_engine()


@pytest.mark.parametrize(("case", "watched"), [("plain", False), ("last_layer", True)])
def test_without_our_kernels_only_a_missing_tap_needs_the_callback(case, watched, pair):
    engine = dg.Engine(*pair("llama", case, type=Q8_0), kernels="ggml", threads=1)
    context = scheduler_of(engine).target.context
    assert context.watches == watched
    assert all(context.io_tensors())


def test_every_type_of_weights_has_a_kernel():
    others = {kind.name for kind in BLOCKS if not kernels.packs(kind)}
    assert others == {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}
    assert len(WEIGHT_TYPES) + len(others) == len(BLOCKS)


@pytest.mark.parametrize("wanted", ["ggml", *kernels.instruction_sets()])
def test_logits_are_scanned_in_the_kernels_that_were_asked_for(wanted, open_engine):
    with mock.patch.object(compute, "Compute", wraps=compute.Compute) as made:
        scans = scheduler_of(open_engine(case=None, kernels=wanted)).target.compute.scans
    assert made.call_args.args[1] == (None if wanted == "ggml" else wanted)
    logits = np.float32(np.random.default_rng(1).normal(size=1001))
    assert scans.largest(logits) == (logits.argmax(), pytest.approx(np.logaddexp.reduce(logits)))
    logits[500] = np.nan
    assert np.isnan(scans.largest(logits)[1])
