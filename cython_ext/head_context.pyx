"""The libllama context of an MTP or EAGLE-3 head. Each of its rows is a token and a hidden state."""

cimport cython
from libc.stdint cimport int32_t

from .context cimport Context
from .ggml_api cimport T, cbool
from .kernels cimport CellOrder, HeadRows
from .llama_api cimport *
from .model cimport Model

import numpy as np

from ..formats.errors import NativeError
from ..formats.target.architectures import HEAD_STATE_OF_OUTPUTS

# EAGLE-3's graph reserves logits for every row of a pass, so passes are short.
_ROWS = 64


@cython.final
@cython.no_gc
cdef class HeadContext(Context):
    """It runs one trained `layer` of `model`, with the cache size and type of `target`.

    `kind` is that of a `HeadFile`. An assistant reads the target's cells, which must be empty at first.
    """

    cdef bint is_eagle, only_caching
    cdef const float[:, ::1] states

    def __init__(self, Model model not None, Context target not None, str kind, int layer, int sequences):
        cdef llama_context_params params = target.params
        params.n_batch = params.n_ubatch = params.n_outputs_max = max(_ROWS, sequences)
        params.n_seq_max, params.n_rs_seq, params.ctx_other = sequences, 0, target.raw
        self.target, self.is_eagle, self.head_state = target, kind == "eagle3", HEAD_STATE_OF_OUTPUTS
        if not self.is_eagle:
            params.ctx_type = LLAMA_CONTEXT_TYPE_MTP
        if target.cell_order is not None and kind != "assistant":
            self.cell_order = CellOrder()
        self.open(model, params)
        llama_set_nextn_layer_offset(self.raw, layer)

        self.seeking_io = True
        self.step([(0, 0, 0)], np.zeros((1, model.state_size), np.float32))
        self.seeking_io = False
        if kind != "assistant":
            self.clear()

    def read(self, int sequence, list tokens, int start, states):
        """Add the keys and values of rows from position `start` on. Our kernels compute nothing else."""
        for at in range(0, len(tokens), self.batch_size):
            self.states, self.only_caching = states[at:at + self.batch_size], True
            self.decode([(sequence, tokens[at:at + self.batch_size], start + at, 0)])

    def step(self, list rows, states, HeadRows head=None):
        """Get the logits of rows, each a sequence, a token and a position. Returns the states that they pass on.

        Every row has logits, since some graphs mix up the rows when only a few do.
        """
        self.states, self.only_caching = states, False
        self.decode([(sequence, [token], position, 1) for sequence, token, position in rows], head)
        return self.features(range(len(rows)), [HEAD_STATE_OF_OUTPUTS])

    def encode(self, const float[:, ::1] features):
        """EAGLE-3's states, from rows of the target's captured layers."""
        cdef int32_t[4] position = [0, 0, 0, 0]
        cdef llama_embd values
        cdef int first, count, row, size = self.model.state_size
        states = np.empty((features.shape[0], size), np.float32)
        self.rows, self.only_caching = 0, False
        for first in range(0, features.shape[0], self.batch_size):
            count = min(self.batch_size, features.shape[0] - first)
            llama_batch_ext_clear(self.batch)
            for row in range(count):
                values = llama_embd(&features[first + row, 0], 1, features.shape[1])
                if llama_batch_ext_add_embd(self.batch, 0, values) < 0:
                    raise NativeError(f"it does not take {features.shape[1]} features")
                # The encoder ignores positions, but libllama wants them to follow the cache's.
                position[0] = llama_memory_seq_pos_max(self.memory, 0) + 1 + row
                llama_batch_ext_set_pos(self.batch, row, position)
            self.process(LLAMA_PROCESS_TYPE_ENCODE)
            states[first:first + count] = <float[:count, :size]>llama_get_embeddings_nextn(self.raw)
        return states

    cdef int add_row(self, int sequence, long token, int32_t position, bint output) except -1:
        cdef int row = Context.add_row(self, sequence, token, position, output)
        if row >= self.states.shape[0]:
            raise IndexError(f"row {row} has no state")
        cdef llama_embd state = llama_embd(&self.states[row, 0], 1, self.states.shape[1])
        if not (
            llama_batch_ext_set_embd_token(self.batch, row, state) if self.is_eagle
            else llama_batch_ext_set_embd_state(self.batch, row, state)
        ):
            raise NativeError(f"it does not take a hidden state of {state.n_embd} values")
        return row

    cdef cbool observe(self, T node, cbool ask) noexcept nogil:
        # With our kernels there is no device, so the graph runs in one piece.
        if ask and self.kernels is not None:
            self.kernels.only_write_caches(node, self.only_caching)
        return Context.observe(self, node, ask)
