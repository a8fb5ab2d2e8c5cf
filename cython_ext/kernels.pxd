from libc.stdint cimport int32_t, uint32_t

from .ggml_api cimport Ctx, T, cbool

cdef extern from "decoder.h":
    enum:
        PAGE_CELLS, LAYER_TENSORS
    ctypedef struct head_rows:
        int leading, count
        const int32_t *extra
    ctypedef struct decoder_spec:
        int layers, hidden, ffn, heads, kv_heads, head_size, context
        float epsilon
        cbool turns_neighbours
        const float *frequencies
        T embedding, final_norm, head
        T *layer_tensors
    ctypedef struct decoder_row:
        int32_t token, position
        char **pages
        float *logits

cdef class Kernels:
    cdef readonly str instruction_set
    cdef void *state
    cdef void take_over(self, T node) noexcept nogil
    cdef void trim(self, T node, const head_rows *head) noexcept nogil
    cdef void only_write_caches(self, T node, bint on) noexcept nogil
    cdef void forget(self, T weights) noexcept nogil

cdef class HeadRows:
    cdef head_rows rows
    cdef const int32_t[::1] extra
    cdef const head_rows *within(self, int vocab_size) except NULL

cdef class DecoderState:
    cdef void *state
    cdef int open(self, int set, int threads, const decoder_spec *spec) except -1
    cdef T node(self, Ctx ctx) noexcept
    cdef void begin(self, const decoder_row *rows, int count, const head_rows *head) noexcept

cdef class CellOrder:
    cdef void *state
    cdef void begin(self, int rows, const int32_t *positions, const int32_t *owners) noexcept nogil
    cdef void placed(self, T keys, const uint32_t *cells, int start, int count) noexcept nogil
    cdef bint observe(self, T node) noexcept nogil

# Searches of a row of logits: in an instruction set or, without one, in plain loops.
cdef class Scans:
    cdef int set
    cdef int argmax(self, const float *logits, int count) noexcept nogil
    cdef float top_k(self, const float *logits, int count, int k, int32_t *indices, float *values) noexcept nogil
