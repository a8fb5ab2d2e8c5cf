from .ggml_api cimport backend_t, device_t, ggml_threadpool
from .kernels cimport Kernels, Scans

cdef enum:
    MAX_DEVICES = 15


cdef class Compute:
    # `devices` ends with NULL. `backends` has one for each device, then the CPU's.
    cdef device_t *devices[MAX_DEVICES + 1]
    cdef backend_t *backends[MAX_DEVICES + 1]
    cdef int backend_count
    cdef ggml_threadpool *pool
    cdef readonly int threads
    # None where ggml's own kernels run.
    cdef readonly Kernels kernels
    cdef readonly Scans scans
    cdef bint repack
    cdef object __weakref__
    cdef backend_t *draft_backend(self) noexcept
