"""Choosing the devices, threads and kernels that a model runs on."""

import os
import re
import socket
from typing import NoReturn
from weakref import WeakKeyDictionary

from ...cython_ext import compute
from ...formats.errors import DFlashError, warn
from ..checks import native_errors
from ..guard import SPAWN_FIX
from ..heap import keep_heap_small
from ..options import EngineConfig, as_strings
from ..system import default_threads
from .memory import Footprint
from .self_check import choose_instruction_set

_ENDPOINT = re.compile(r"([\w.-]+):(\d{1,5})", re.ASCII)
_RPC_FIX = "Start `dflash-gguf worker` there, of the same version."
# The servers that each live `Compute` is connected to.
_connected: WeakKeyDictionary[compute.Compute, list[str]] = WeakKeyDictionary()
# Loading ggml has started any GPU's driver, which works only in this process.
_GPU_PROCESS = os.getpid() if compute.device_names() else None


def open_compute(config: EngineConfig, footprint: Footprint) -> compute.Compute:
    """The back ends that `config` asks for. Our kernels serve models that stay on the CPU."""
    servers = {endpoint: _connect(endpoint) for endpoint in as_strings(config.rpc)}
    remote = [name for names in servers.values() for name in names]
    chosen = _choose_devices(as_strings(config.devices), remote)
    if config.gpu_layers and not (chosen or config.devices):
        warn(
            "there is no GPU to put layers on, so all run on the CPU; "
            "to use one, reinstall dflash-gguf with its CMAKE_ARGS"
        )
    if config.gpu_layers == 0:
        chosen = []
    repack = bool(chosen) or footprint.leaves_room_to_repack()
    instruction_set = choose_instruction_set(config.kernels, () if chosen else footprint.types)
    if instruction_set and not repack:
        warn("too little memory is free to repack the weights, so ggml's kernels run from the file")
        instruction_set = None
    keep_heap_small()
    with native_errors("device", "starting it", "Choose another with --device."):
        opened = compute.Compute(
            config.threads or default_threads(), instruction_set, chosen, repack
        )
    _connected[opened] = [e for e, names in servers.items() if set(names) & set(chosen)]
    return opened


def runs_on_cpu(config: EngineConfig) -> bool:
    """Whether its caches will lie in this machine's main memory."""
    return config.gpu_layers == 0 or not (
        as_strings(config.rpc) or _choose_devices(as_strings(config.devices), [])
    )


def worker_devices(config: EngineConfig) -> list[str]:
    """What an RPC server on this machine lends."""
    _require_rpc()
    return _choose_devices(as_strings(config.devices), []) or ["CPU"]


def run_worker(address: str, devices: list[str], config: EngineConfig) -> NoReturn:
    """Be ggml's RPC server until the process ends."""
    with native_errors(address, "serving there", "Choose another --host or --port."):
        compute.serve_rpc(address.encode(), devices, config.threads or default_threads())


def _choose_devices(named: tuple[str, ...], remote: list[str]) -> list[str]:
    """The devices other than the CPU: those `named`, or else all that are worth using."""
    # Even for the CPU, since libllama asks every device for its kind, and CUDA then aborts.
    if _GPU_PROCESS not in (None, os.getpid()):
        raise DFlashError("device", "this process forked after the GPU's driver started", SPAWN_FIX)
    local = [name for name in compute.device_names() if not name.startswith("RPC")]
    for name in named:
        if name not in (*local, *remote, "CPU"):
            fix = f"Choose from: {', '.join([*remote, *local, 'CPU'])}."
            raise DFlashError("device", f"this build has no {name!r}", fix)
    wanted = named or [*remote, *_worth_using(local)]
    return [name for name in dict.fromkeys(wanted) if name != "CPU"]


def _require_rpc() -> None:
    if not compute.supports_rpc():
        fix = "Reinstall it with CMAKE_ARGS=-DGGML_RPC=ON and --no-cache-dir."
        raise DFlashError("rpc", "dflash-gguf was built without RPC", fix)


def _worth_using(names: list[str]) -> list[str]:
    """As llama.cpp chooses: each GPU through one back end, and integrated ones only if alone."""
    discrete: dict[str, str] = {}
    integrated: dict[str, list[str]] = {}
    for name in names:
        backend, is_integrated, address = compute.describe_device(name)
        if is_integrated:
            integrated.setdefault(backend, []).append(name)
        else:
            discrete.setdefault(address or name, name)
    return list(discrete.values()) or next(iter(integrated.values()), [])


def _connect(endpoint: str) -> list[str]:
    match = _ENDPOINT.fullmatch(endpoint)
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise DFlashError("rpc", f"{endpoint!r} is not an address", "Give it as HOST:PORT.")
    _require_rpc()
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
