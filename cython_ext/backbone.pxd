from libc.stdint cimport uint16_t

from .draft_graph cimport DraftGraph
from .ggml_api cimport T

cdef class Backbone(DraftGraph):
    cdef T tokens, hidden
    # For each block: its ring, the slots of it in use, and a mask input for each kind of layer.
    cdef list rings, spans, masks
    cdef int width
    cdef bint flash
    cdef uint16_t[::1] mask_values
    # The activations that `peak` reads, or None.
    cdef list watched
    cdef T watch(self, T x) except NULL
    cdef T block_rows(self, T x, int block) noexcept
    cdef T stack(self, T above, T rows) noexcept
    cdef T sublayer(self, int layer, str kind, T x) except NULL
    cdef T attention(self, int layer, T x) except NULL
    cdef T attend(self, int layer, int block, T q, T k, T v) except NULL
    cdef T cached_heads(self, T cache, long span) except NULL
    cdef T feed_forward(self, int layer, T x) except NULL
    cdef T convolve_blocks(self, T x, T base, T taps, int side) except NULL
    cdef T convolve(self, T x, T base, T taps, int side) except NULL
    cdef int set_blocks(self, list anchors, list starts) except -1
