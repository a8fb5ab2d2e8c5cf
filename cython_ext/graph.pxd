from .compute cimport Compute
from .ggml_api cimport Ctx, T, ggml_cgraph, ggml_type, scheduler_t

cdef class Graph:
    cdef Compute compute
    cdef Ctx ctx
    cdef ggml_cgraph *nodes
    cdef scheduler_t *scheduler
    cdef T input(self, ggml_type kind, long columns, long rows) noexcept
    cdef T output(self, T tensor) noexcept
    cdef int allocate(self) except -1
    cdef int run(self) except -1

cdef void put(T tensor, const void *data) noexcept nogil
