"""Tensors that outlive a graph: weights, and the draft's cache."""

cimport cython
from libc.stdint cimport int64_t, uint8_t

from .ggml_api cimport *

import mmap


@cython.final
cdef class Tensor:
    """A ggml tensor, and a reference that keeps it alive."""

    def read(self):
        cdef bytearray data = bytearray(ggml_nbytes(self.raw))
        ggml_backend_tensor_get(self.raw, <char *>data, 0, len(data))
        return data

    def write(self, const uint8_t[::1] data):
        if <size_t>data.shape[0] != ggml_nbytes(self.raw):
            raise ValueError("the data does not have the tensor's size")
        ggml_backend_tensor_set(self.raw, &data[0], 0, data.shape[0])

    def clear(self):
        ggml_backend_buffer_clear(self.raw.buffer, 0)


cdef Tensor wrap(T raw, object owner):
    cdef Tensor tensor = Tensor.__new__(Tensor)
    tensor.raw, tensor.owner = raw, owner
    return tensor


@cython.final
@cython.no_gc
cdef class Storage:
    """One tensor's description and buffer."""

    def __cinit__(self, Compute compute not None, int kind, shape):
        cdef int64_t[4] sizes
        if not 1 <= len(shape) <= 4:
            raise ValueError("a tensor has one to four dimensions")
        for i, size in enumerate(reversed(shape)):
            sizes[i] = size
        self.compute = compute
        self.ctx = ggml_init(ggml_init_params(ggml_tensor_overhead(), NULL, True))
        self.raw = ggml_new_tensor(self.ctx, <ggml_type>kind, len(shape), sizes)

    def __dealloc__(self):
        if self.buffer and self.compute.kernels is not None:
            self.compute.kernels.forget(self.raw)
        ggml_backend_buffer_free(self.buffer)
        ggml_free(self.ctx)


def zeros(Compute compute, int kind, shape):
    """A cleared tensor on the draft's device."""
    cdef Storage storage = Storage(compute, kind, shape)
    storage.buffer = ggml_backend_alloc_ctx_tensors(storage.ctx, compute.draft_backend())
    if not storage.buffer:
        raise MemoryError
    ggml_backend_buffer_clear(storage.buffer, 0)
    return wrap(storage.raw, storage)


def weights(Compute compute, int kind, shape, data):
    """A constant with a copy of `data`, on the draft's device."""
    cdef Tensor tensor = zeros(compute, kind, shape)
    tensor.write(memoryview(data).cast("B"))
    ggml_backend_buffer_set_usage(tensor.raw.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
    return tensor


def map_file(path):
    """For `load`. Each mapping keeps a file descriptor, so many tensors should share one."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def load(Compute compute, info, bint on_host=False, whole_file=None):
    """A tensor of a GGUF file: mapped where it runs on the CPU, else copied to the device."""
    skip = info.offset % mmap.ALLOCATIONGRANULARITY
    if whole_file is None:
        with open(info.path, "rb") as file:
            mapping = mmap.mmap(
                file.fileno(), skip + info.nbytes, access=mmap.ACCESS_READ, offset=info.offset - skip
            )
    else:
        mapping = memoryview(whole_file)[info.offset - skip:info.offset + info.nbytes]
        if len(mapping) < skip + info.nbytes:
            raise OSError("the file is shorter than its header says")
    if compute.has_devices and not on_host:
        return weights(compute, info.type, info.shape, memoryview(mapping)[skip:])
    cdef const uint8_t[::1] data = mapping
    cdef Storage storage = Storage(compute, info.type, info.shape)
    storage.memory = mapping
    storage.buffer = ggml_backend_cpu_buffer_from_ptr(<void *>&data[0], data.shape[0])
    ggml_backend_buffer_set_usage(storage.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
    ggml_backend_tensor_alloc(storage.buffer, storage.raw, <void *>&data[<size_t>skip])
    return wrap(storage.raw, storage)
