"""The draft's K/V ring. Masks come from the slots' positions, so wrapping copies nothing."""

cimport cython

from .ggml_api cimport GGML_TYPE_F32, ggml_backend_tensor_copy, ggml_backend_tensor_get, ggml_backend_tensor_set
from .tensors cimport Tensor

import numpy as np

from ..formats.errors import NativeError
from .tensors import zeros

cdef enum:
    # Rows kept beyond the window, so that a short rewind loses nothing.
    SLACK = 64
    HALF_MINUS_INF = 0xFC00


@cython.final
cdef class Ring:
    def __init__(self, compute, int kind, int layers, int row_size, int window, int state_size):
        self.window = window
        # A GPU's fast attention needs a multiple of 256.
        self.bucket = 256 if compute.has_devices else 64
        self.capacity = self.padded(window + SLACK) - BLOCK_SLOTS
        shape = (BLOCK_SLOTS + self.capacity, row_size)
        self.keys = [zeros(compute, kind, shape) for _ in range(layers)]
        self.values = [zeros(compute, kind, shape) for _ in range(layers)]
        self.states = [zeros(compute, GGML_TYPE_F32, (shape[0], state_size))] if state_size else []
        self.positions = np.full(self.capacity, -1, np.int32)
        self.lost = -1

    @property
    def end(self):
        """One past the newest position; 0 when the ring is empty."""
        return self.positions[(self.head + self.capacity - 1) % self.capacity] + 1

    cdef int newest(self) noexcept:
        """The slot of the newest row; if there is none, one whose state is never written."""
        cdef int slot = (self.head + self.capacity - 1) % self.capacity
        return BLOCK_SLOTS + slot if self.positions[slot] >= 0 else 0

    cdef int claim(self, int position) noexcept:
        cdef int slot = self.head
        if self.extent == 0:
            self.lost = min(self.lost, position - 1)
        self.lost = max(self.lost, self.positions[slot])
        self.positions[slot] = position
        self.head = (slot + 1) % self.capacity
        self.extent = max(self.extent, slot + 1)
        return BLOCK_SLOTS + slot

    def rewind(self, int position, least=None):
        """Drop the rows from `position` on, and return the position to append from.

        That is earlier, and the ring is emptied, if the window now reaches overwritten rows.
        With `least`, only so many rows before `position` have to be there.
        """
        cdef int start = max(position - (self.window if least is None else min(least, self.window)), 0)
        if self.lost >= start or position == 0 or (least is not None and self.end < start):
            self.positions[:] = -1
            self.head, self.extent, self.lost = 0, 0, start - 1
            return start
        while self.end > position:
            self.head = (self.head + self.capacity - 1) % self.capacity
            self.positions[self.head] = -1
        if self.positions[self.capacity - 1] < 0 and self.lost < 0:
            self.extent = self.head
        return position if least is None else max(self.end, start)

    def copy_from(self, Ring other not None):
        """Take the rows of another ring of the same draft."""
        cdef Tensor own, given
        for own, given in zip(self.keys + self.values + self.states, other.keys + other.values + other.states):
            ggml_backend_tensor_copy(given.raw, own.raw)
        self.positions[:] = other.positions
        self.head, self.extent, self.lost = other.head, other.extent, other.lost

    def save(self, int start, int end):
        """The rows of those positions, tensor after tensor, or None unless it holds them all."""
        cdef int count = end - start, first = (self.head + self.capacity + start - self.end) % self.capacity
        if not max(self.end - self.capacity, 0) <= start < end <= self.end or self.positions[first] != start:
            return None
        rows = np.empty(count * self.row_bytes(), np.uint8)
        cdef uint8_t[::1] data = rows
        self.copy_rows(&data[0], count, 0, first, False)
        return rows

    def restore(self, int start, int end, const uint8_t[::1] rows):
        """Add what `save` gave, from its own end on. If that lies before `start`, it begins anew."""
        if not self.end < end or rows.shape[0] != (end - start) * self.row_bytes():
            raise NativeError("the saved rows do not fit its draft's ring")
        if self.end < start:
            self.rewind(0)
            self.lost = start - 1
        cdef int position, skip = max(self.end - start, 0)
        self.copy_rows(<uint8_t *>&rows[0], end - start, skip, self.head, True)
        for position in range(start + skip, end):
            self.claim(position)

    cdef Py_ssize_t row_bytes(self):
        return sum([(<Tensor>tensor).raw.nb[1] for tensor in self.keys + self.values + self.states])

    cdef copy_rows(self, uint8_t *data, int count, int skip, int first, bint inwards):
        """Between the slots from `first` on, and `count` rows of each tensor but for the first `skip`."""
        cdef Tensor tensor
        cdef int row, slot, rows
        cdef size_t size
        for tensor in self.keys + self.values + self.states:
            row, size = skip, tensor.raw.nb[1]
            while row < count:
                slot = (first + row - skip) % self.capacity
                rows = min(count - row, self.capacity - slot)
                if inwards:
                    ggml_backend_tensor_set(tensor.raw, data + row * size, (BLOCK_SLOTS + slot) * size, rows * size)
                else:
                    ggml_backend_tensor_get(tensor.raw, data + row * size, (BLOCK_SLOTS + slot) * size, rows * size)
                row += rows
            data += count * size

    def wipe(self):
        """Zero the rows too: a masked NaN still poisons attention."""
        for tensor in self.keys + self.values + self.states:
            tensor.clear()
        self.rewind(0)

    cdef int padded(self, int rows) noexcept nogil:
        return (BLOCK_SLOTS + rows + self.bucket - 1) // self.bucket * self.bucket

    cdef int span(self) noexcept nogil:
        """The slots that attention reads: whole buckets, so that one graph serves many rounds."""
        return self.padded(self.extent)

    cdef void fill_mask(self, uint16_t *mask, int anchor, int width, int window, bint causal) noexcept nogil:
        cdef int query, slot, key, span = self.span()
        cdef int oldest = max(anchor - self.window, 0), low, high
        cdef const int32_t *positions = &self.positions[0]
        for query in range(anchor, anchor + width):
            low = max(oldest, query - window + 1) if window else oldest
            high = query if causal else query + min(window - 1, width) if window else anchor + width
            for slot in range(BLOCK_SLOTS):
                key = anchor + slot - (BLOCK_SLOTS - width)
                mask[slot] = 0 if max(low, anchor) <= key <= high else HALF_MINUS_INF
            for slot in range(span - BLOCK_SLOTS):
                mask[BLOCK_SLOTS + slot] = 0 if positions[slot] >= low else HALF_MINUS_INF
            mask += span
