"""A target's cache in libllama: passes over chains and trees, captured states, and rollback."""

cimport cython
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, strcmp

from .ggml_api cimport *
from .llama_api cimport *
from .tensors cimport wrap

import numpy as np

from .compute import take_error

cdef enum:
    MAX_TREE_ROWS = 128


cdef cbool on_node(T node, cbool ask, void *context) noexcept nogil:
    return (<Context>context).observe(node, ask)


cdef bint is_weight(T tensor, const char *name=NULL) noexcept nogil:
    return (
        (name == NULL or strcmp(tensor.name, name) == 0)
        and tensor.buffer != NULL
        and ggml_backend_buffer_get_usage(tensor.buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS
    )


@cython.final
@cython.no_gc
cdef class Context:
    def __cinit__(
        self, Model model not None, *, int size, int batch_size, int outputs, int key_type,
        int value_type, flash, layers, bint native_taps, int sequences, int snapshots,
    ):
        self.model, self.kernels = model, model.compute.kernels
        self.batch_size, self.outputs, self.sequences = batch_size, outputs, sequences
        self.taps.resize(len(layers))
        cdef bint watches = self.kernels is not None or model.compute.remote
        for i, layer in enumerate(layers):
            if not -1 <= layer <= model.layer_count:
                raise RuntimeError(f"it has no layer {layer}")
            self.taps[i].layer = layer
            self.taps[i].native = native_taps and layer + 1 < model.layer_count
            self.taps[i].node_name = b"result_norm" if layer == model.layer_count else f"l_out-{layer}".encode()
            watches = True

        cdef llama_context_params params = llama_context_default_params()
        params.n_ctx = size
        params.n_batch = params.n_ubatch = batch_size
        params.n_outputs_max, params.n_seq_max, params.n_rs_seq = outputs, sequences, snapshots
        params.n_threads = params.n_threads_batch = model.compute.threads
        params.type_k, params.type_v = <ggml_type>key_type, <ggml_type>value_type
        if flash is not None:
            params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.kv_unified = params.swa_full = params.no_perf = True
        if watches:
            params.cb_eval, params.cb_eval_user_data = on_node, <void *>self
        take_error()
        with nogil:
            self.raw = llama_init_from_model(model.raw, params)
        if not self.raw:
            raise RuntimeError(take_error())
        self.memory = llama_get_memory(self.raw)
        if not self.memory:
            raise RuntimeError("it is not a text generator")
        llama_attach_threadpool(self.raw, model.compute.pool, model.compute.pool)
        self.snapshots, self.causal = llama_n_rs_seq(self.raw), llama_get_causal_attn(self.raw)
        self.batch = llama_batch_ext_init(self.raw)
        for i in range(len(layers)):
            if self.taps[i].native:
                llama_set_embeddings_layer_inp(self.raw, self.taps[i].layer + 1, True)

        # One pass shows where the embedding and head are, and gets the weights repacked.
        self.seeking_io = True
        self.skips_padding = self.exact = self.kernels is not None
        self.decode([0], 0, 1)
        self.seeking_io = False
        self.clear()

    def __dealloc__(self):
        if self.batch:
            llama_batch_ext_free(self.batch)
        llama_free(self.raw)

    cdef cbool observe(self, T node, cbool ask) noexcept nogil:
        if self.seeking_io and ask:
            if node.op == GGML_OP_GET_ROWS and is_weight(node.src[0], "token_embd.weight"):
                self.embedding = node.src[0]
            elif node.op == GGML_OP_MUL_MAT and (
                is_weight(node.src[0], "output.weight") or is_weight(node.src[0], "token_embd.weight")
            ):
                self.head = node.src[0]
        if ask and self.kernels is not None:
            self.kernels.take_over(node)
            if self.seeking_io:
                self.note_left_to_ggml(node)
        if node.name[0] != b"l" and node.name[0] != b"r":
            return not ask
        cdef size_t i, held
        cdef Tap *tap
        for i in range(self.taps.size()):
            tap = &self.taps[i]
            if tap.native or strcmp(node.name, tap.node_name.c_str()) != 0:
                continue
            if ask:
                return node.type == GGML_TYPE_F32 and ggml_is_contiguous(node)
            held = tap.copied.size()
            tap.copied.resize(held + ggml_nelements(node))
            ggml_backend_tensor_get(node, tap.copied.data() + held, 0, ggml_nbytes(node))
        return not ask

    cdef void note_left_to_ggml(self, T node) noexcept nogil:
        cdef bint product = node.op in (GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID)
        if product and is_weight(node.src[0]):
            self.skips_padding = self.exact = False
        # A product with an input is a quantised cache's rotation, which treats each head alike.
        elif node.op == GGML_OP_FLASH_ATTN_EXT or (product and node.src[0].op != GGML_OP_NONE):
            self.exact = False

    def io_tensors(self):
        """The model's own embedding and head; None for one that its graph did not show."""
        return (
            wrap(self.embedding, self.model) if self.embedding else None,
            wrap(self.head, self.model) if self.head else None,
        )

    cdef int begin(self, int rows, int outputs) except -1:
        if not (0 < rows <= self.batch_size and 0 <= outputs <= min(rows, self.outputs)):
            raise ValueError(f"a pass of {rows} rows with {outputs} outputs does not fit")
        self.rows = 0
        llama_batch_ext_clear(self.batch)
        for i in range(self.taps.size()):
            self.taps[i].copied.clear()
        return 0

    cdef int add_row(self, long token, int32_t position, unsigned sequences, bint output) except -1:
        self.model.check_token(token)
        cdef int32_t[4] positions = [position, position, position, position]  # M-RoPE reads four
        cdef int row = -1, sequence
        for sequence in range(self.sequences):
            if not sequences >> sequence & 1:
                continue
            if row < 0:
                row = llama_batch_ext_add_token(self.batch, sequence, token)
            else:
                llama_batch_ext_add_seq(self.batch, row, sequence)
        llama_batch_ext_set_pos(self.batch, row, positions)
        llama_batch_ext_set_output_logits(self.batch, row, output)
        return 0

    cdef int process(self, int rows, int first_output) except -1:
        cdef int status
        with nogil:
            status = llama_process(self.raw, LLAMA_PROCESS_TYPE_DECODE, self.batch)
            llama_synchronize(self.raw)
        if status:
            raise RuntimeError(take_error() or f"the pass failed with status {status}")
        self.rows, self.first_output = rows, first_output
        return 0

    def decode(self, list tokens, int start, int outputs):
        """Run a chain from position `start`, with logits for its last `outputs` rows."""
        cdef int row, rows = len(tokens)
        self.begin(rows, outputs)
        for row in range(rows):
            self.add_row(tokens[row], start + row, 1, row >= rows - outputs)
        self.process(rows, rows - outputs)

    def decode_tree(self, list tokens, list parents, int start, int padding=0):
        """Run a tree whose rows follow their parents. `truncate` must come next.

        The leading rows that form a chain join the text; each other leaf takes a spare sequence.
        The last `padding` rows only give the pass a shape: where `skips_padding`, they are not computed.
        """
        cdef int row, parent, rows = len(tokens), trunk = 1, used = 1
        cdef unsigned[MAX_TREE_ROWS] below
        cdef int[MAX_TREE_ROWS] depth
        if rows > MAX_TREE_ROWS or len(parents) != rows or not 0 <= padding < rows:
            raise ValueError("the tree is malformed")
        self.begin(rows, rows)
        below[0], depth[0] = (1 << self.sequences) - 1, 0  # all of them, so graphs stay alike
        for row in range(1, rows):
            parent = parents[row]
            if not 0 <= parent < row:
                raise ValueError("the tree is malformed")
            depth[row] = depth[parent] + 1
            trunk += trunk == row == parent + 1
            below[row] = trunk > row
        for row in range(rows - 1, 0, -1):
            if not below[row]:
                below[row] = 1 << used
                used += 1
            below[<int>parents[row]] |= below[row]
        if used > self.sequences:
            raise ValueError("the tree has too many leaves")
        for sequence in range(1, self.sequences):
            llama_memory_seq_cp(self.memory, 0, sequence, self.mirrored, start)
        self.mirrored, self.branched = start, True
        for row in range(rows):
            self.add_row(tokens[row], start + depth[row], below[row], True)
        if self.kernels is None:
            self.process(rows, 0)
            return
        self.kernels.set_padding(rows - padding, rows)
        try:
            self.process(rows, 0)
        finally:
            self.kernels.set_padding(0, 0)

    cdef float *logits(self, int row) except NULL:
        if not self.first_output <= row < self.rows:
            raise IndexError(f"row {row} of the last pass has no logits")
        return llama_get_logits_ith(self.raw, row)

    def copy_logits(self, int row):
        return np.array(<float[:self.model.vocab_size]>self.logits(row))

    cdef const float *captured(self, size_t index) noexcept:
        """One tap's rows from the last pass; NULL if the graph did not show just one for each token."""
        cdef Tap *tap = &self.taps[index]
        if not self.rows:
            return NULL
        if tap.native:
            return llama_get_embeddings_layer_inp(self.raw, tap.layer + 1)
        return tap.copied.data() if tap.copied.size() == <size_t>self.rows * self.model.hidden_size else NULL

    def missing_layers(self):
        """The layers whose outputs the last pass did not show."""
        return [self.taps[i].layer for i in range(self.taps.size()) if not self.captured(i)]

    def features(self, rows):
        """The captured layers' outputs for `rows` of the last pass, side by side."""
        cdef size_t i, at, width = self.model.hidden_size
        cdef int row
        cdef const float *source
        result = np.empty((len(rows), self.taps.size() * width), np.float32)
        cdef float[:, ::1] out = result
        for i in range(self.taps.size()):
            source = self.captured(i)
            if not source:
                raise RuntimeError(f"the last pass did not show the output of layer {self.taps[i].layer}")
            for at, row in enumerate(rows):
                if not 0 <= row < self.rows:
                    raise IndexError(f"the last pass had no row {row}")
                memcpy(&out[at, i * width], source + row * width, width * sizeof(float))
        return result

    def truncate(self, int length):
        """Keep `length` positions of the text. False, and no change, if the cache cannot."""
        if self.branched or length < self.mirrored:
            self.mirrored, self.branched = min(self.mirrored, length), False
            for sequence in range(1, self.sequences):
                llama_memory_seq_rm(self.memory, sequence, self.mirrored, -1)
        return llama_memory_seq_rm(self.memory, 0, length, -1)

    def clear(self, bint zero=False):
        llama_memory_clear(self.memory, zero)
        self.rows = self.mirrored = self.branched = 0

    def save(self, bint recurrent_only):
        cdef unsigned flags = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if recurrent_only else 0
        state = np.empty(llama_state_seq_get_size_ext(self.raw, 0, flags), np.uint8)
        cdef uint8_t[::1] data = state
        if not llama_state_seq_get_data_ext(self.raw, &data[0], data.shape[0], 0, flags):
            raise RuntimeError(take_error() or "its state could not be saved")
        return state

    def restore(self, const uint8_t[::1] state, bint recurrent_only):
        cdef unsigned flags = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if recurrent_only else 0
        if not recurrent_only:
            self.clear()
        if not llama_state_seq_set_data_ext(self.raw, &state[0], state.shape[0], 0, flags):
            raise RuntimeError(take_error() or "its state could not be restored")
