"""Rows from one ggml type to another, without the GIL."""

from libc.math cimport copysignf
from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t, uint16_t
from libc.string cimport memcpy

import numpy as np


cdef extern from "ggml.h" nogil:
    enum ggml_type:
        GGML_TYPE_F32
        GGML_TYPE_Q8_0
        GGML_TYPE_COUNT

    struct ggml_type_traits:
        int64_t blck_size
        size_t type_size
        void (*to_float)(const void *, float *, int64_t) noexcept nogil

    const ggml_type_traits *ggml_get_type_traits(ggml_type)
    uint16_t ggml_fp32_to_fp16(float)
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
    cdef int32_t bits, top = 0
    cdef float peak
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(&bits, values + i, 4)
        bits &= 0x7FFFFFFF
        top = bits if bits > top else top
    memcpy(&peak, &top, 4)
    return peak


cdef void _to_q8_0(const float *values, uint8_t *out, Py_ssize_t count) noexcept nogil:
    """The bytes of ggml's quantiser, whose call to `roundf` for each value does not vectorise."""
    # The float just below a half. Adding it and truncating rounds exactly as `roundf` does.
    cdef float nudge = 0.49999997
    cdef float scale, inverse, scaled
    cdef uint16_t half
    cdef int8_t steps[32]
    cdef Py_ssize_t i
    for _ in range(count // 32):
        scale = _peak(values, 32) / <float>127
        # The inverse of a smaller scale could overflow, and f16 stores it as 0 anyway.
        inverse = <float>1 / scale if scale > 1e-38 else 0
        for i in range(32):
            scaled = values[i] * inverse
            steps[i] = <int8_t><int32_t>(scaled + copysignf(nudge, scaled))
        half = ggml_fp32_to_fp16(scale)
        memcpy(out, &half, 2)
        memcpy(out + 2, steps, 32)
        values += 32
        out += 34


def recode(
    const uint8_t[:, ::1] rows, int source, int wanted, Py_ssize_t width, float limit, float scale=1
):
    cdef const ggml_type_traits *reading = _traits(source, width)
    cdef const ggml_type_traits *writing = _traits(wanted, width)
    if rows.shape[1] != width // reading.blck_size * <Py_ssize_t>reading.type_size:
        raise ValueError(f"{rows.shape[1]} bytes are not a row of {width} values")
    cdef bint same = source == wanted and scale == 1
    if not same and ggml_quantize_requires_imatrix(<ggml_type>wanted):
        raise ValueError(f"ggml type {wanted} needs an importance matrix")

    row_bytes = width // writing.blck_size * <Py_ssize_t>writing.type_size
    result = np.empty((0 if same else rows.shape[0], row_bytes), np.uint8)
    cdef uint8_t[:, ::1] out = result
    # One row at a time, so that the floats never leave the cache.
    cdef float[::1] floats = np.empty(width, np.float32)
    cdef float *values = &floats[0]
    cdef Py_ssize_t row, i
    cdef float peak = 0
    with nogil:
        for row in range(rows.shape[0]):
            if source == <int>GGML_TYPE_F32:
                memcpy(&floats[0], &rows[row, 0], width * sizeof(float))
            else:
                reading.to_float(&rows[row, 0], &floats[0], width)
            if scale != 1:
                for i in range(width):
                    values[i] *= scale
            peak = _peak(&floats[0], width)
            if not peak <= limit:
                break
            if same:
                continue
            if wanted == <int>GGML_TYPE_Q8_0:
                _to_q8_0(&floats[0], &out[row, 0], width)
            else:
                ggml_quantize_chunk(<ggml_type>wanted, &floats[0], &out[row, 0], 0, 1, width, NULL)
    if not peak <= limit:
        raise OverflowError(peak)
    return np.asarray(rows) if same else result
