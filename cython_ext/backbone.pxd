from libc.stdint cimport uint16_t

from .draft_graph cimport DraftGraph
from .ggml_api cimport T

cdef class Backbone(DraftGraph):
    cdef T tokens, hidden
    cdef int span
    cdef bint flash
    # One mask input for each distinct kind of layer.
    cdef dict masks
    cdef uint16_t[::1] mask_values
    # The activations that `peak` reads, or None.
    cdef list watched
    cdef T watch(self, T x) except NULL
    cdef T sublayer(self, int layer, str kind, T x) except NULL
    cdef T attention(self, int layer, T x) except NULL
    cdef T cached_heads(self, T cache) except NULL
    cdef T feed_forward(self, int layer, T x) except NULL
    cdef T convolve(self, T x, T base, T taps, int side) except NULL
    cdef int set_block(self, int anchor, int position) except -1
