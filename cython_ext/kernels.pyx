"""The one module that links the C in `csrc/`; the others reach it through here."""

cimport cython
from libc.math cimport expf

from .ggml_api cimport GGML_N_TASKS_MAX, GGML_TYPE_F32, ggml_custom_4d, ggml_type

import numpy as np

cdef enum:
    MAX_CHOICES = 16

cdef extern from "kernels.h" nogil:
    const char *dg_isa_name(int index)
    void *dg_kernels_new(int set, int threads)
    void dg_kernels_free(void *)
    bint dg_take_over(void *, T node)
    void dg_trim(T node, const head_rows *)
    void dg_only_write_caches(T node, bint on)
    bint dg_packs(ggml_type)
    void dg_forget(void *, T weights)
    int dg_argmax(int set, const float *, int)
    float dg_top_k(int set, const float *, int, int, int32_t *, float *)

cdef extern from "decoder.h" nogil:
    void *dg_decoder_new(int set, int threads, const decoder_spec *)
    void dg_decoder_free(void *)
    void dg_decoder_begin(void *, const decoder_row *, int, const head_rows *)
    void dg_decode(T, int, int, void *) noexcept

cdef extern from "cells.h" nogil:
    void *dg_cells_new()
    void dg_cells_free(void *)
    void dg_cells_begin(void *, int, const int32_t *, const int32_t *)
    void dg_cells_placed(void *, T keys, const uint32_t *, int, int)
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

    cdef void trim(self, T node, const head_rows *head) noexcept nogil:
        dg_trim(node, head)

    cdef void only_write_caches(self, T node, bint on) noexcept nogil:
        dg_only_write_caches(node, on)

    cdef void forget(self, T weights) noexcept nogil:
        dg_forget(self.state, weights)


@cython.final
cdef class HeadRows:
    """The rows of a head to score: so many `leading` ones and the `extra` ones after them, or else all."""

    def __cinit__(self, int leading=0, extra=()):
        self.extra = np.array(sorted(extra), np.int32)
        self.rows = head_rows(leading, len(extra), NULL)
        if self.rows.count:
            self.rows.extra = &self.extra[0]
        if leading < 0 or leading % 16 or (self.rows.count and not 0 < leading <= self.extra[0]):
            raise ValueError("extra rows come after whole groups of leading ones")

    cdef const head_rows *within(self, int vocab_size) except NULL:
        if self.rows.leading > vocab_size or (self.rows.count and self.extra[self.rows.count - 1] >= vocab_size):
            raise IndexError("a row is outside the head")
        return &self.rows


@cython.final
cdef class DecoderState:
    cdef int open(self, int set, int threads, const decoder_spec *spec) except -1:
        with nogil:
            self.state = dg_decoder_new(set, threads, spec)
        if not self.state:
            raise MemoryError
        return 0

    def __dealloc__(self):
        dg_decoder_free(self.state)

    cdef T node(self, Ctx ctx) noexcept:
        return ggml_custom_4d(ctx, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, dg_decode, GGML_N_TASKS_MAX, self.state)

    cdef void begin(self, const decoder_row *rows, int count, const head_rows *head) noexcept:
        dg_decoder_begin(self.state, rows, count, head)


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

    cdef void placed(self, T keys, const uint32_t *cells, int start, int count) noexcept nogil:
        dg_cells_placed(self.state, keys, cells, start, count)

    cdef bint observe(self, T node) noexcept nogil:
        return dg_cells_observe(self.state, node)


@cython.final
cdef class Scans:
    def __cinit__(self, str instruction_set):
        self.set = instruction_sets().index(instruction_set) if instruction_set else -1

    cdef int argmax(self, const float *logits, int count) noexcept nogil:
        return dg_argmax(self.set, logits, count)

    cdef float top_k(self, const float *logits, int count, int k, int32_t *indices, float *values) noexcept nogil:
        return dg_top_k(self.set, logits, count, k, indices, values)

    def likeliest(self, const float[::1] logits, int count):
        """The indices of the best `count`, each with its probability."""
        cdef int32_t[MAX_CHOICES] best
        cdef float[MAX_CHOICES] values
        count = max(1, min(count, MAX_CHOICES, logits.shape[0]))
        cdef float total = self.top_k(&logits[0], logits.shape[0], count, best, values)
        return [(best[i], expf(values[i] - total)) for i in range(count)]

    def largest(self, const float[::1] logits):
        """For the self-check: the index of the largest, and the log of the sum of all exponentials."""
        cdef int32_t index
        cdef float value
        total = self.top_k(&logits[0], logits.shape[0], 1, &index, &value)
        return index, total
