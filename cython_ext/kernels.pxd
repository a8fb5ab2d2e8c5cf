from libc.stdint cimport int32_t

from .ggml_api cimport T

cdef class Kernels:
    cdef readonly str instruction_set
    cdef void *state
    cdef void take_over(self, T node) noexcept nogil
    cdef void forget(self, T weights) noexcept nogil

cdef class CellOrder:
    cdef void *state
    cdef void begin(self, int rows, const int32_t *positions, const int32_t *owners) noexcept nogil
    cdef bint observe(self, T node) noexcept nogil

# Searches of a row of logits: in an instruction set or, without one, in plain loops.
cdef class Scans:
    cdef readonly str instruction_set
    cdef int set
    cdef int argmax(self, const float *logits, int count) noexcept nogil
    cdef float top_k(self, const float *logits, int count, int k, int32_t *indices, float *values) noexcept nogil
