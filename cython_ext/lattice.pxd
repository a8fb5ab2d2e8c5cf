from .backbone cimport Backbone
from .ggml_api cimport T

# A path through the lattice scores the dot product of each outgoing vector with the next incoming.
cdef struct Lattice:
    # A row for each candidate, slot by slot and the likeliest first.
    T ids, incoming, outgoing
    # The outgoing vector of the text so far.
    T start

cdef int build_lattice(Backbone graph, T logits, T hidden, T context, Lattice *lattice) except -1
