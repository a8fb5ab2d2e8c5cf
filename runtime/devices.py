"""Choosing the devices, threads and kernels that a model runs on."""

import functools
import os
import re
import socket
import warnings
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize, quantize
from gguf import GGMLQuantizationType as Type

from ..cython_ext import compute, kernels, single_op, tensors
from ..formats.errors import DFlashError, DFlashWarning
from .checks import native_errors
from .options import MAX_THREADS, Setup

_ENDPOINT = re.compile(r"([\w.-]+):(\d{1,5})", re.ASCII)
_RPC_FIX = "Start ggml-rpc-server there, built from the same llama.cpp revision."
# The servers that each live `Compute` is connected to. Its lock stands in for it as the key.
_connected: WeakKeyDictionary[object, list[str]] = WeakKeyDictionary()


def open_compute(setup: Setup) -> compute.Compute:
    """The back ends that `setup` asks for. Our kernels serve models that stay on the CPU."""
    servers = {endpoint: _connect(endpoint) for endpoint in setup.rpc}
    remote = [name for names in servers.values() for name in names]
    known = compute.device_names()
    local = [name for name in known if not name.startswith("RPC")]
    for name in setup.devices:
        if name not in (*local, *remote, "CPU"):
            fix = f"Choose from: {', '.join([*remote, *local, 'CPU'])}."
            raise DFlashError("device", f"this build of llama-cpp-python has no {name!r}", fix)
    chosen = [name for name in dict.fromkeys(setup.devices or [*remote, *local]) if name != "CPU"]
    if setup.gpu_layers and not chosen:
        fix = "Reinstall llama-cpp-python with CMAKE_ARGS for your GPU, or leave the option out."
        raise DFlashError("gpu_layers", "there is no device to put layers on", fix)
    if setup.gpu_layers == 0:
        chosen = []
    own = setup.kernels == "auto" and not chosen and own_kernels_work()
    with native_errors("device", "starting it", "Choose another with --device."):
        opened = compute.Compute(setup.threads or default_threads(), own, chosen)
    _connected[opened.lock] = [e for e, names in servers.items() if set(names) & set(chosen)]
    return opened


@functools.cache
def own_kernels_work() -> bool:
    """Whether this CPU has our kernels, and ggml lets them take over a graph."""
    # An accelerator such as BLAS would be handed nodes that only the CPU back end can run.
    if not kernels.cpu_supported() or compute.device_names(accelerators=True):
        return False
    values = np.sin(np.arange(19 * 64, dtype=np.float32)).reshape(19, 64)
    weights, x = quantize(values[:16], Type.Q8_0), values[16:]
    trial = compute.Compute(1, True)
    product, taken = single_op.multiply(
        trial,
        tensors.weights(trial, Type.Q8_0, (16, 64), weights),
        tensors.weights(trial, Type.F32, x.shape, x),
    )
    if taken and np.allclose(product[0], x @ dequantize(weights, Type.Q8_0).T, atol=0.01):
        return True
    message = "the AVX2 kernels failed their self-check, so ggml's own kernels run instead"
    warnings.warn(message, DFlashWarning, stacklevel=2)
    return False


def default_threads() -> int:
    """One for each physical core that this process may use, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return min(os.cpu_count() or 1, MAX_THREADS)
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    quota = re.fullmatch(r"(\d+) (\d+)\s*", _read("/sys/fs/cgroup/cpu.max"))
    return max(1, min(len(cores), int(quota[1]) // int(quota[2]) if quota else MAX_THREADS))


def require_memory(
    on: compute.Compute, option: str, kind: Type, values: int, more_bytes: int = 0
) -> None:
    """Refuse a cache that the system would grant, and then kill the process for using."""
    length, size = GGML_QUANT_SIZES[kind]
    needed = values // length * size + more_bytes
    if on.cpu_only and needed > (limit := _memory_limit()):
        cause = f"its cache needs {needed >> 20} MiB of memory, and {limit >> 20} MiB is free"
        raise DFlashError(option, cause, "Lower it, or use --cache-type q8_0.")


def _memory_limit() -> int:
    free = re.findall(r"(?:MemAvailable|SwapFree): +(\d+) kB", _read("/proc/meminfo"))
    limit = 1024 * sum(map(int, free)) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    quota = _read("/sys/fs/cgroup/memory.max").strip()
    return min(limit, int(quota)) if quota.isdigit() else limit


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _connect(endpoint: str) -> list[str]:
    match = _ENDPOINT.fullmatch(endpoint)
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise DFlashError("rpc", f"{endpoint!r} is not an address", "Give it as HOST:PORT.")
    if not compute.supports_rpc():
        fix = "Reinstall it with CMAKE_ARGS=-DGGML_RPC=ON and pip's --no-cache-dir."
        raise DFlashError("rpc", "llama-cpp-python was built without RPC", fix)
    try:
        # ggml would wait for minutes on a silent host, and remembers a server that has since gone.
        # A server takes one connection at a time, so one that we are using would not answer.
        if not any(endpoint in endpoints for endpoints in list(_connected.values())):
            socket.create_connection((match[1], int(match[2])), timeout=5).close()
    except (OSError, UnicodeError) as error:
        raise DFlashError(endpoint, f"no RPC server is reachable ({error})", _RPC_FIX) from None
    if names := compute.add_rpc_server(endpoint.encode()):
        return names
    raise DFlashError(endpoint, "it does not answer as an RPC server of this version", _RPC_FIX)
