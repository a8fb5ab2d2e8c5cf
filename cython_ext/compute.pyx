"""ggml's back ends: which exist, and the devices, threads and kernels that a model runs on."""

cimport cython
from libc.stdio cimport snprintf
from libc.string cimport strlen
from posix.dlfcn cimport RTLD_NOW, dlopen

from .ggml_api cimport *

import os
import threading
from contextlib import contextmanager, nullcontext

from ..formats.errors import NativeError
from . import LIBLLAMA, openmp  # no-cython-lint: it makes forking safe

cdef extern from "<dlfcn.h>" nogil:
    ctypedef struct Dl_info:
        const char *dli_fname
    int dladdr(const void *, Dl_info *)

cdef extern from "llama.h" nogil:
    void llama_backend_init()
    void llama_log_set(ggml_log_callback, void *)

ctypedef ggml_threadpool *(*new_pool_t)(ggml_threadpool_params *) noexcept
ctypedef void (*free_pool_t)(ggml_threadpool *) noexcept
ctypedef void (*set_pool_t)(backend_t *, ggml_threadpool *) noexcept
ctypedef void (*set_threads_t)(backend_t *, int) noexcept
ctypedef registry_t *(*add_server_t)(const char *) noexcept nogil
ctypedef void (*start_server_t)(const char *, const char *, size_t, size_t, device_t **) noexcept nogil

cdef extern from *:
    """
    // Each thread has its own, so that one engine never reports another's error.
    static _Thread_local char errors[1024];
    """
    char errors[1024]

_registry_lock = threading.Lock()
# The addresses of the back ends that a load has taken out of ggml's registry.
_hidden = set()


cdef void keep_errors(ggml_log_level level, const char *text, void *_) noexcept nogil:
    cdef size_t used
    if level == GGML_LOG_LEVEL_ERROR:
        used = strlen(errors)
        snprintf(errors + used, sizeof(errors) - used, "%s", text)


def take_error():
    """The first error that libllama has logged in this thread since the last call. The rest echo it."""
    first = (<bytes>errors).decode(errors="replace").strip().partition("\n")[0]
    errors[0] = 0
    return first


# Fetched by name, because some builds load even the CPU back end at run time.
cdef void *cpu_function(const char *name) noexcept:
    return ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("CPU"), name)


def device_names(bint accelerators=False):
    """The devices that can hold a model or, with `accelerators`, those that help the CPU."""
    cdef device_t *device
    names = []
    for i in range(ggml_backend_dev_count()):
        device = ggml_backend_dev_get(i)
        kind = ggml_backend_dev_type(device)
        if kind != GGML_BACKEND_DEVICE_TYPE_CPU and (kind == GGML_BACKEND_DEVICE_TYPE_ACCEL) == accelerators:
            names.append(ggml_backend_dev_name(device).decode())
    return names


def describe_device(str name):
    """Its back end's name, whether it is an integrated GPU, and its bus address if it has one."""
    cdef device_t *device = ggml_backend_dev_by_name(name.encode())
    if not device:
        raise ValueError(f"there is no device {name}")
    cdef ggml_backend_dev_props props
    ggml_backend_dev_get_props(device, &props)
    return (
        ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)).decode(),
        props.type == GGML_BACKEND_DEVICE_TYPE_IGPU,
        props.device_id.decode() if props.device_id else None,
    )


@contextmanager
def _accelerators_hidden():
    """libllama gives products to any accelerator that is registered, such as BLAS, and that cannot
    run a node that our kernels have taken over. It looks for them only while it loads."""
    cdef registry_t *registry
    cdef Dl_info library
    with _registry_lock:
        devices = [<size_t>ggml_backend_dev_get(i) for i in range(ggml_backend_dev_count())]
        accelerators = {
            <size_t>ggml_backend_dev_backend_reg(<device_t *><size_t>device)
            for device in devices
            if ggml_backend_dev_type(<device_t *><size_t>device) == GGML_BACKEND_DEVICE_TYPE_ACCEL
        }
        for address in accelerators:
            registry = <registry_t *><size_t>address
            # Or ggml would close a library that it opened itself.
            if dladdr(registry, &library):
                dlopen(library.dli_fname, RTLD_NOW)
            ggml_backend_unload(registry)
            _hidden.add(address)
        try:
            yield
        finally:
            _show_accelerators()


def _show_accelerators():
    while _hidden:
        ggml_backend_register(<registry_t *><size_t>_hidden.pop())


def _after_fork():
    """A thread that was loading has stayed with the parent, and will not end its load here."""
    global _registry_lock
    _registry_lock = threading.Lock()
    _show_accelerators()


def supports_rpc():
    return ggml_backend_reg_by_name("RPC") != NULL


def add_rpc_server(bytes endpoint):
    """Register a server's devices and return their names: none if it does not answer."""
    cdef add_server_t add = <add_server_t>ggml_backend_reg_get_proc_address(
        ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server"
    )
    cdef registry_t *server = add(endpoint)
    if not server:
        return []
    ggml_backend_register(server)
    return [
        ggml_backend_dev_name(ggml_backend_reg_dev_get(server, i)).decode()
        for i in range(ggml_backend_reg_dev_count(server))
    ]


def serve_rpc(bytes endpoint, names, size_t threads):
    """Lend these devices to one client after another. It returns only by raising."""
    cdef start_server_t start = <start_server_t>ggml_backend_reg_get_proc_address(
        ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_start_server"
    )
    cdef device_t *devices[MAX_DEVICES]
    cdef size_t i, count = min(len(names), MAX_DEVICES)
    for i in range(count):
        devices[i] = ggml_backend_dev_by_name(names[i].encode())
        if not devices[i]:
            raise ValueError(f"there is no device {names[i]}")
    cdef const char *address = endpoint
    take_error()
    with nogil:
        start(address, NULL, threads, count, devices)
    raise NativeError(take_error() or "it cannot listen there")


@cython.final
cdef class Compute:
    """What a target and its draft share. It runs one graph at a time.

    Without an `instruction_set`, none of our kernels runs, and with `devices` only the scans of
    logits do. Without `repack`, ggml's kernels read the weights where the file is mapped.
    """

    def __cinit__(self, int threads, str instruction_set, devices=(), bint repack=True):
        if len(devices) > MAX_DEVICES:
            raise NativeError(f"ggml schedules at most {MAX_DEVICES} devices")
        self.threads, self.repack = threads, repack
        self.kernels = Kernels(instruction_set, threads) if instruction_set and not devices else None
        self.scans = Scans(instruction_set)
        cdef device_t *device
        for i, name in enumerate([*devices, "CPU"]):
            device = ggml_backend_dev_by_name(name.encode())
            self.backends[i] = ggml_backend_dev_init(device, NULL) if device else NULL
            if not self.backends[i]:
                raise NativeError(take_error() or f"device {name} does not start")
            self.backend_count += 1
            if i < len(devices):
                self.devices[i] = device
        cdef ggml_threadpool_params params = ggml_threadpool_params_default(threads)
        cdef backend_t *cpu = self.backends[self.backend_count - 1]
        self.pool = (<new_pool_t>cpu_function("ggml_threadpool_new"))(&params)
        (<set_pool_t>cpu_function("ggml_backend_cpu_set_threadpool"))(cpu, self.pool)
        (<set_threads_t>cpu_function("ggml_backend_set_n_threads"))(cpu, threads)

    def __dealloc__(self):
        for i in range(self.backend_count):
            ggml_backend_free(self.backends[i])
        if self.pool:
            (<free_pool_t>cpu_function("ggml_threadpool_free"))(self.pool)

    def loading(self):
        """A context manager to load a model or a context of libllama in."""
        return nullcontext() if self.kernels is None else _accelerators_hidden()

    @property
    def has_devices(self):
        """Whether anything runs elsewhere than on the CPU."""
        return self.backend_count > 1

    @property
    def remote(self):
        """Whether a device is an RPC server. Graphs then need an eval callback, even an idle one.

        A server drops its stored graphs whenever a buffer is freed, and the client aborts when it
        next asks for one. A graph that runs under a callback is sent afresh each time.
        """
        for i in range(self.backend_count - 1):
            if ggml_backend_dev_name(self.devices[i]).startswith(b"RPC"):
                return True
        return False

    cdef backend_t *draft_backend(self) noexcept:
        # libllama puts the head, which the draft borrows, on the last device.
        return self.backends[max(self.backend_count - 2, 0)]


os.register_at_fork(after_in_child=_after_fork)
llama_log_set(keep_errors, NULL)
if not ggml_backend_reg_by_name("CPU"):
    ggml_backend_load_all_from_path(os.fsencode(LIBLLAMA.parent))
llama_backend_init()
