"""A small dense model on our own pass, with the part of `Context`'s interface that a draft needs."""

cimport cython
from libc.stdint cimport uint8_t
from libc.stdlib cimport calloc, free, realloc

from .compute cimport Compute
from .ggml_api cimport *
from .graph cimport Graph
from .kernels cimport LAYER_TENSORS, PAGE_CELLS, DecoderState, HeadRows, decoder_row, decoder_spec
from .tensors cimport Tensor

import numpy as np

# In the order of `csrc/decoder.c`.
_LAYER_ROLES = "q k v o gate up down attn_norm ffn_norm q_norm k_norm q_bias k_bias v_bias".split()


@cython.final
@cython.no_gc
cdef class Decoder(Graph):
    """`tensors` holds the weights by role, and `shape` is a `DenseShape` that they fit.

    Each of the `sequences` holds up to `size` positions, in pages that come and go with its text.
    """

    cdef DecoderState state
    cdef object kept
    cdef T *layer_tensors
    cdef int size, vocab_size
    cdef size_t page_bytes
    cdef list pages
    # For each sequence, room for the addresses of all its pages.
    cdef char **addresses
    cdef int most_pages
    cdef decoder_row *rows
    # By row of the last pass.
    cdef dict logits

    def __init__(self, Compute compute not None, shape, dict tensors, frequencies, int size, int sequences):
        Graph.__init__(self, compute, 8)
        cdef const float[::1] each_pair = frequencies
        cdef int layer, role
        if compute.kernels is None or each_pair.shape[0] * 2 != shape.head_size:
            raise ValueError("it needs our kernels, and a frequency for each pair of a head")
        self.kept, self.size, self.logits = (tensors, frequencies), size, {}
        self.page_bytes = shape.layers * shape.kv_heads * 2 * PAGE_CELLS * shape.head_size * 2
        self.pages, self.most_pages = [[] for _ in range(sequences)], size // PAGE_CELLS + 1
        self.addresses = <char **>calloc(<size_t>sequences * self.most_pages, sizeof(char *))
        self.layer_tensors = <T *>calloc(shape.layers * LAYER_TENSORS, sizeof(T))
        if not (self.addresses and self.layer_tensors):
            raise MemoryError
        for layer in range(shape.layers):
            for role, name in enumerate(_LAYER_ROLES):
                if tensor := tensors.get(f"layers.{layer}.{name}"):
                    self.layer_tensors[layer * LAYER_TENSORS + role] = (<Tensor?>tensor).raw
        cdef decoder_spec spec = decoder_spec(
            shape.layers, shape.hidden, shape.ffn, shape.heads, shape.kv_heads, shape.head_size, size,
            shape.epsilon, shape.turns_neighbours, &each_pair[0], (<Tensor?>tensors["embedding"]).raw,
            (<Tensor?>tensors["final_norm"]).raw, (<Tensor?>tensors["head"]).raw, self.layer_tensors,
        )
        self.vocab_size = spec.head.ne[1]
        self.state = DecoderState()
        self.state.open(compute.scans.set, compute.threads, &spec)
        self.output(self.state.node(self.ctx))
        self.allocate()

    def __dealloc__(self):
        free(self.layer_tensors)
        free(self.addresses)
        free(self.rows)

    def decode(self, list segments, HeadRows head=None):
        """As `Context.decode`. A sequence's rows follow what it holds."""
        cdef int sequence, start, outputs, at, row = 0, count = sum([len(segment[1]) for segment in segments])
        cdef float[::1] logits
        cdef decoder_row *rows = <decoder_row *>realloc(self.rows, max(count, 1) * sizeof(decoder_row))
        if not rows:
            raise MemoryError
        self.rows, self.logits = rows, {}
        for sequence, tokens, start, outputs in segments:
            if not 0 <= start <= self.size - len(tokens):
                raise ValueError(f"{len(tokens)} rows from position {start} do not fit")
            self.reserve(sequence, start + len(tokens))
            for at in range(len(tokens)):
                if not 0 <= tokens[at] < self.vocab_size:
                    raise IndexError(f"token {tokens[at]} is outside the vocabulary")
                rows[row] = decoder_row(tokens[at], start + at, self.addresses + sequence * self.most_pages, NULL)
                if at >= len(tokens) - outputs:
                    logits = self.logits[row] = np.empty(self.vocab_size, np.float32)
                    rows[row].logits = &logits[0]
                row += 1
        head = HeadRows() if head is None else head
        self.state.begin(rows, count, head.within(self.vocab_size))
        self.run()

    cdef int reserve(self, int sequence, int length) except -1:
        if not 0 <= sequence < len(self.pages):
            raise IndexError(f"there is no sequence {sequence}")
        cdef uint8_t[::1] page
        pages = self.pages[sequence]
        while len(pages) * PAGE_CELLS < length:
            page = array = np.zeros(self.page_bytes, np.uint8)
            self.addresses[sequence * self.most_pages + len(pages)] = <char *>&page[0]
            pages.append(array)
        return 0

    def copy_logits(self, int row):
        """Each pass has new ones, so this needs no copy."""
        return self.logits[row]

    def truncate(self, int sequence, int length):
        # One page more, or a text that ends near a page's edge would get a new one in every round.
        del self.pages[sequence][length // PAGE_CELLS + 2 if length else 0:]
        return True

    def share(self, int source, int destination, int start, int end):
        """Copy the pages that hold the positions up to `end`, whole."""
        self.reserve(destination, min(end, self.size))
        for own, given in zip(self.pages[destination], self.pages[source]):
            own[:] = given
