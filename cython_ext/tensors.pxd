from .compute cimport Compute
from .ggml_api cimport Ctx, T, ggml_backend_buffer

cdef class Tensor:
    cdef T raw
    # Whatever frees `raw`.
    cdef object owner

cdef class Storage:
    cdef Compute compute
    cdef Ctx ctx
    cdef T raw
    cdef ggml_backend_buffer *buffer
    # The host memory under `buffer`, where that is borrowed.
    cdef object memory

cdef Tensor wrap(T raw, object owner)
