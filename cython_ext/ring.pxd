from libc.stdint cimport int32_t, uint8_t, uint16_t

cdef enum:
    # The first slots hold the block's own keys and values, for one pass.
    BLOCK_SLOTS = 64

cdef class Ring:
    cdef readonly int window, capacity
    # Attention reads a whole number of these.
    cdef int bucket
    # One tensor for each layer, with a row for each slot.
    cdef readonly list keys, values
    # For LiLiCorr, one more: each row as its scorer sees it.
    cdef readonly list states
    # The position in each slot after the block's; -1 marks a slot as not valid.
    cdef int32_t[::1] positions
    # The next slot to write, and how many have been written since the ring was cleared.
    cdef int head, extent
    # The highest position that the ring no longer holds although it was in the text, or -1.
    cdef int lost
    cdef int newest(self) noexcept
    cdef int claim(self, int position) noexcept
    cdef Py_ssize_t row_bytes(self)
    cdef copy_rows(self, uint8_t *data, int count, int skip, int first, bint inwards)
    cdef int padded(self, int rows) noexcept nogil
    cdef int span(self) noexcept nogil
    cdef void fill_mask(self, uint16_t *mask, int anchor, int width, int window, bint causal) noexcept nogil
