from .ggml_api cimport T
from .graph cimport Graph
from .tensors cimport Tensor

cdef class DraftGraph(Graph):
    cdef object spec
    cdef dict tensors
    cdef int rows
    cdef T positions, slots
    cdef T weight(self, str role) except NULL
    cdef T scaled(self, str role, T x) except NULL
    cdef T look_up(self, str role, T ids) except NULL
    cdef T hadamard(self, str role, T x) except NULL
    cdef T embed(self, T ids) except NULL
    cdef T linear(self, str role, T x) except NULL
    cdef T norm(self, str role, T x) except NULL
    cdef T heads(self, int layer, str role, T x) except NULL
    cdef T keys(self, int layer, T x) except NULL
    cdef T values(self, int layer, T x) except NULL
    cdef T store(self, Tensor cache, T x) except NULL
