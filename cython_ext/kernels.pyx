"""The one module that links the C in `csrc/`; the others reach it through here."""

cimport cython

cdef extern from "kernels.h" nogil:
    bint dg_cpu_supported()
    void *dg_kernels_new(int threads)
    void dg_kernels_free(void *)
    bint dg_take_over(void *, T node)
    void dg_set_padding(void *, int, int)
    void dg_forget(void *, T weights)
    int dg_argmax(const float *, int)
    float dg_top_k(const float *, int, int, int32_t *, float *)


def cpu_supported():
    return dg_cpu_supported()


@cython.final
cdef class Kernels:
    def __cinit__(self, int threads):
        self.state = dg_kernels_new(threads)
        if not self.state:
            raise MemoryError

    def __dealloc__(self):
        dg_kernels_free(self.state)

    cdef void take_over(self, T node) noexcept nogil:
        dg_take_over(self.state, node)

    cdef void set_padding(self, int live, int padded) noexcept nogil:
        dg_set_padding(self.state, live, padded)

    cdef void forget(self, T weights) noexcept nogil:
        dg_forget(self.state, weights)


cdef int argmax(const float *logits, int count) noexcept nogil:
    return dg_argmax(logits, count)


cdef float top_k(const float *logits, int count, int k, int32_t *indices, float *values) noexcept nogil:
    return dg_top_k(logits, count, k, indices, values)
