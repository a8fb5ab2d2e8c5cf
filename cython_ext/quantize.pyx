"""Rows from one ggml type to another, without the GIL."""

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

import numpy as np


cdef extern from "ggml.h" nogil:
    enum ggml_type:
        GGML_TYPE_F32
        GGML_TYPE_COUNT

    struct ggml_type_traits:
        int64_t blck_size
        size_t type_size
        void (*to_float)(const void *, float *, int64_t) noexcept nogil

    const ggml_type_traits *ggml_get_type_traits(ggml_type)
    bint ggml_quantize_requires_imatrix(ggml_type)
    size_t ggml_quantize_chunk(
        ggml_type, const float *, void *, int64_t, int64_t, int64_t, const float *)


cdef const ggml_type_traits *_traits(int kind, Py_ssize_t width) except NULL:
    """ggml aborts on a type or width that it cannot handle, so those raise here."""
    cdef const ggml_type_traits *traits = NULL
    if 0 <= kind < <int>GGML_TYPE_COUNT:
        traits = ggml_get_type_traits(<ggml_type>kind)
    if traits == NULL or (traits.to_float == NULL and kind != <int>GGML_TYPE_F32):
        raise ValueError(f"ggml type {kind} does not hold weights")
    if width <= 0 or width % traits.blck_size:
        raise ValueError(f"ggml type {kind} cannot hold rows of {width} values")
    return traits


cdef float _peak(const float *values, Py_ssize_t count) noexcept nogil:
    """The largest magnitude. As integers, floats keep their order and NaN comes out on top."""
    cdef uint32_t bits, top = 0
    cdef float peak
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(&bits, values + i, 4)
        bits &= 0x7FFFFFFFU
        top = bits if bits > top else top
    memcpy(&peak, &top, 4)
    return peak


def recode(const uint8_t[:, ::1] rows, int source, int wanted, Py_ssize_t width, float limit):
    cdef const ggml_type_traits *reading = _traits(source, width)
    cdef const ggml_type_traits *writing = _traits(wanted, width)
    if rows.shape[1] != width // reading.blck_size * <Py_ssize_t>reading.type_size:
        raise ValueError(f"{rows.shape[1]} bytes are not a row of {width} values")
    cdef bint same = source == wanted
    if not same and ggml_quantize_requires_imatrix(<ggml_type>wanted):
        raise ValueError(f"ggml type {wanted} needs an importance matrix")

    row_bytes = width // writing.blck_size * <Py_ssize_t>writing.type_size
    result = np.empty((0 if same else rows.shape[0], row_bytes), np.uint8)
    cdef uint8_t[:, ::1] out = result
    # One row at a time, so that the floats never leave the cache.
    cdef float[::1] floats = np.empty(width, np.float32)
    cdef Py_ssize_t row
    cdef float peak = 0
    with nogil:
        for row in range(rows.shape[0]):
            if source == <int>GGML_TYPE_F32:
                memcpy(&floats[0], &rows[row, 0], width * sizeof(float))
            else:
                reading.to_float(&rows[row, 0], &floats[0], width)
            peak = _peak(&floats[0], width)
            if not peak <= limit:
                break
            if not same:
                ggml_quantize_chunk(<ggml_type>wanted, &floats[0], &out[row, 0], 0, 1, width, NULL)
    if not peak <= limit:
        raise OverflowError(peak)
    return np.asarray(rows) if same else result
