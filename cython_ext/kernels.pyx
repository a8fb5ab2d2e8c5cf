"""The one module that links the C in `csrc/`; the others reach it through here."""

cimport cython

from .ggml_api cimport ggml_type

cdef extern from "kernels.h" nogil:
    const char *dg_isa_name(int index)
    void *dg_kernels_new(int set, int threads)
    void dg_kernels_free(void *)
    bint dg_take_over(void *, T node)
    bint dg_packs(ggml_type)
    void dg_forget(void *, T weights)
    int dg_argmax(int set, const float *, int)
    float dg_top_k(int set, const float *, int, int, int32_t *, float *)

cdef extern from "cells.h" nogil:
    void *dg_cells_new()
    void dg_cells_free(void *)
    void dg_cells_begin(void *, int, const int32_t *, const int32_t *)
    bint dg_cells_observe(void *, T node)


def instruction_sets():
    """The names of those that this CPU runs, the fastest first."""
    names = []
    while dg_isa_name(len(names)):
        names.append(dg_isa_name(len(names)).decode())
    return names


def packs(int kind):
    """Whether matrices of this ggml type get a repacked copy."""
    return dg_packs(<ggml_type>kind)


@cython.final
cdef class Kernels:
    def __cinit__(self, str instruction_set, int threads):
        self.instruction_set = instruction_set
        self.state = dg_kernels_new(instruction_sets().index(instruction_set), threads)
        if not self.state:
            raise MemoryError

    def __dealloc__(self):
        dg_kernels_free(self.state)

    cdef void take_over(self, T node) noexcept nogil:
        dg_take_over(self.state, node)

    cdef void forget(self, T weights) noexcept nogil:
        dg_forget(self.state, weights)


@cython.final
cdef class CellOrder:
    def __cinit__(self):
        self.state = dg_cells_new()
        if not self.state:
            raise MemoryError

    def __dealloc__(self):
        dg_cells_free(self.state)

    cdef void begin(self, int rows, const int32_t *positions, const int32_t *owners) noexcept nogil:
        dg_cells_begin(self.state, rows, positions, owners)

    cdef bint observe(self, T node) noexcept nogil:
        return dg_cells_observe(self.state, node)


@cython.final
cdef class Scans:
    def __cinit__(self, str instruction_set):
        self.instruction_set = instruction_set
        self.set = instruction_sets().index(instruction_set) if instruction_set else -1

    cdef int argmax(self, const float *logits, int count) noexcept nogil:
        return dg_argmax(self.set, logits, count)

    cdef float top_k(self, const float *logits, int count, int k, int32_t *indices, float *values) noexcept nogil:
        return dg_top_k(self.set, logits, count, k, indices, values)

    def largest(self, const float[::1] logits):
        """For the self-check: the index of the largest, and the log of the sum of all exponentials."""
        cdef int32_t index
        cdef float value
        total = self.top_k(&logits[0], logits.shape[0], 1, &index, &value)
        return index, total
