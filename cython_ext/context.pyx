"""A libllama context: passes over several sequences, captured states, and edits of its cache."""

cimport cython
from libc.math cimport isfinite
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, strcmp, strstr

from .ggml_api cimport *
from .llama_api cimport *
from .tensors cimport wrap

import numpy as np

from ..formats.errors import NativeError
from ..formats.target.architectures import HEAD_STATE, HEAD_STATE_OF_OUTPUTS
from .compute import take_error

# Tokens with their log probabilities.
Scores = list[tuple[int, float]]

cdef enum:
    MAX_CHOICES = 20

cdef extern from "kv_cells.h" nogil:
    ctypedef void dg_placed(void *, T, const uint32_t *, int, int) noexcept
    int64_t dg_kv_cell_bytes(llama_memory_i *)
    bint dg_kv_save(llama_memory_i *, int sequence, int start, int count, uint8_t *) except +
    bint dg_kv_restore(
        llama_memory_i *, int sequence, int start, int count, int skip, const int32_t *tokens, const uint8_t *,
        dg_placed *, void *,
    ) except +

cdef unsigned RECURRENT_ONLY = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


cdef cbool on_node(T node, cbool ask, void *context) noexcept nogil:
    return (<Context>context).observe(node, ask)


cdef void on_placed(void *context, T keys, const uint32_t *cells, int start, int count) noexcept nogil:
    if (<Context>context).cell_order is not None:
        (<Context>context).cell_order.placed(keys, cells, start, count)


cdef bint is_weight(T tensor, const char *name=NULL) noexcept nogil:
    return (
        (name == NULL or strcmp(tensor.name, name) == 0)
        and tensor.buffer != NULL
        and ggml_backend_buffer_get_usage(tensor.buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS
    )


cdef bint is_adapter_matrix(T tensor) noexcept nogil:
    return tensor.op == GGML_OP_NONE and tensor.buffer != NULL and strstr(tensor.name, ".weight.lora_") != NULL


cdef bint is_output_matrix(T tensor) noexcept nogil:
    if strstr(tensor.name, ".nextn.shared_head_head.weight"):
        return is_weight(tensor)
    return is_weight(tensor, "output.weight") or is_weight(tensor, "token_embd.weight")


@cython.no_gc
cdef class Context:
    def __init__(
        self, Model model not None, *, int size, int batch_size, int outputs, int cache_type,
        flash, layers, bint native_taps, int sequences, int snapshots, bint watch=False,
    ):
        # One sequence alone fills its cells in order.
        self.cell_order = CellOrder() if model.compute.kernels is not None and sequences > 1 else None
        self.watches = watch
        self.head_state = max({HEAD_STATE, HEAD_STATE_OF_OUTPUTS}.intersection(layers), default=0)
        layers = [layer for layer in layers if layer not in (HEAD_STATE, HEAD_STATE_OF_OUTPUTS)]
        self.taps.resize(len(layers))
        for i, layer in enumerate(layers):
            if not -1 <= layer <= model.layer_count:
                raise NativeError(f"it has no layer {layer}")
            self.taps[i].layer = layer
            self.taps[i].native = native_taps and layer + 1 < model.layer_count
            self.taps[i].node_name = b"result_norm" if layer == model.layer_count else f"l_out-{layer}".encode()
            self.watches |= not self.taps[i].native

        cdef llama_context_params params = llama_context_default_params()
        params.n_ctx = size
        params.n_batch = params.n_ubatch = batch_size
        params.n_outputs_max, params.n_seq_max, params.n_rs_seq = outputs, sequences, snapshots
        params.n_threads = params.n_threads_batch = model.compute.threads
        params.type_k = params.type_v = <ggml_type>cache_type
        if flash is not None:
            params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.kv_unified = params.swa_full = params.no_perf = True
        self.open(model, params)
        cdef float scale = 1
        if model.adapter:
            llama_set_adapters_lora(self.raw, &model.adapter, 1, &scale)

        # One pass shows where the embedding and head are, and gets the weights repacked.
        self.seeking_io, self.exact = True, self.kernels is not None
        self.decode([(0, [0], 0, 1)])
        self.seeking_io = False
        self.clear()

    cdef int open(self, Model model, llama_context_params params) except -1:
        self.model, self.kernels, self.params = model, model.compute.kernels, params
        self.batch_size, self.outputs, self.sequences = params.n_batch, params.n_outputs_max, params.n_seq_max
        # An eval callback makes a GPU wait after each part of a graph, so it is set only if needed.
        self.watches |= self.kernels is not None or model.compute.remote
        if self.watches:
            params.cb_eval, params.cb_eval_user_data = on_node, <void *>self
        take_error()
        with model.compute.loading():
            with nogil:
                self.raw = llama_init_from_model(model.raw, params)
        if not self.raw:
            raise NativeError(take_error())
        self.memory = llama_get_memory(self.raw)
        if not self.memory:
            raise NativeError("it is not a text generator")
        llama_attach_threadpool(self.raw, model.compute.pool, model.compute.pool)
        self.snapshots, self.causal = llama_n_rs_seq(self.raw), llama_get_causal_attn(self.raw)
        cell_bytes = dg_kv_cell_bytes(self.memory)
        self.cell_bytes = None if cell_bytes < 0 else cell_bytes
        self.batch = llama_batch_ext_init(self.raw)
        self.set_capture(True)
        return 0

    def __dealloc__(self):
        if self.batch:
            llama_batch_ext_free(self.batch)
        llama_free(self.raw)

    cdef cbool observe(self, T node, cbool ask) noexcept nogil:
        if self.seeking_io and ask:
            # libllama does not mark an adapter's matrices as weights, and our kernels take only those.
            if node.op in (GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID) and is_adapter_matrix(node.src[0]):
                ggml_backend_buffer_set_usage(node.src[0].buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
            if node.op == GGML_OP_GET_ROWS and is_weight(node.src[0], "token_embd.weight"):
                self.embedding = node.src[0]
            elif node.op == GGML_OP_MUL_MAT and is_output_matrix(node.src[0]):
                self.head = node.src[0]
        if ask and self.kernels is not None:
            self.kernels.take_over(node)
            if node.op == GGML_OP_CUSTOM and node.src[0] == self.head:
                self.kernels.trim(node, &self.scored)
            if self.cell_order is not None and not self.cell_order.observe(node):
                self.exact = False
            if self.seeking_io:
                self.note_left_to_ggml(node)
        if not self.capturing or (node.name[0] != b"l" and node.name[0] != b"r"):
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
            self.exact = False
        # A product with an input is a quantised cache's rotation, which treats each head alike.
        elif node.op == GGML_OP_FLASH_ATTN_EXT or (product and node.src[0].op != GGML_OP_NONE):
            self.exact = False

    def io_tensors(self):
        """The model's own embedding and head; None for one that its graph did not show."""
        if not self.watches:
            return Context(
                self.model, size=256, batch_size=8, outputs=1, cache_type=GGML_TYPE_F16,
                flash=None, layers=(), native_taps=False, sequences=1,
                snapshots=0, watch=True,
            ).io_tensors()
        return (
            wrap(self.embedding, self.model) if self.embedding else None,
            wrap(self.head, self.model) if self.head else None,
        )

    def set_capture(self, bint on):
        """Whether later passes keep the captured layers. A change makes libllama plan anew."""
        if on != self.capturing:
            for i in range(self.taps.size()):
                if self.taps[i].native:
                    llama_set_embeddings_layer_inp(self.raw, self.taps[i].layer + 1, on)
            if self.head_state:
                llama_set_embeddings_nextn(self.raw, on, self.head_state == HEAD_STATE_OF_OUTPUTS)
        self.capturing, self.rows = on, 0

    def decode(self, list segments, HeadRows head=None):
        """Run one pass. A segment is one sequence's rows: its id, their tokens, the position of the
        first, and how many of the last need logits. With `head`, the logits of other tokens may be junk."""
        cdef int row, start, outputs, count = sum([len(segment[1]) for segment in segments])
        outputs = sum([segment[3] for segment in segments])
        if not (0 < count <= self.batch_size and 0 <= outputs <= self.outputs):
            raise ValueError(f"a pass of {count} rows with {outputs} outputs does not fit")
        self.rows = 0
        self.scored = head_rows(0, 0, NULL) if head is None else head.within(self.model.vocab_size)[0]
        llama_batch_ext_clear(self.batch)
        self.positions.clear()
        self.owners.clear()
        self.has_logits.clear()
        for i in range(self.taps.size()):
            self.taps[i].copied.clear()
        for owner, (sequence, tokens, start, outputs) in enumerate(segments):
            for row in range(len(tokens)):
                self.add_row(sequence, tokens[row], start + row, row >= len(tokens) - outputs)
                self.owners.push_back(owner)
        if self.cell_order is not None:
            self.cell_order.begin(count, self.positions.data(), self.owners.data())
        self.process(LLAMA_PROCESS_TYPE_DECODE)
        self.rows = count

    cdef int process(self, llama_process_type kind) except -1:
        cdef int status
        take_error()
        with nogil:
            status = llama_process(self.raw, kind, self.batch)
            llama_synchronize(self.raw)
        if status:
            raise NativeError(take_error() or f"the pass failed with status {status}")
        return 0

    cdef int add_row(self, int sequence, long token, int32_t position, bint output) except -1:
        self.model.check_token(token)
        cdef int32_t[4] positions = [position, position, position, position]  # M-RoPE reads four
        cdef int row = llama_batch_ext_add_token(self.batch, self.checked_id(sequence), token)
        llama_batch_ext_set_pos(self.batch, row, positions)
        llama_batch_ext_set_output_logits(self.batch, row, output)
        self.positions.push_back(position)
        self.has_logits.push_back(output)
        return row

    cdef int checked_id(self, int sequence) except -1:
        if not 0 <= sequence < self.sequences:
            raise IndexError(f"there is no sequence {sequence}")
        return sequence

    cdef float *logits(self, int row) except NULL:
        if not (0 <= row < self.rows and self.has_logits[row]):
            raise IndexError(f"row {row} of the last pass has no logits")
        return llama_get_logits_ith(self.raw, row)

    def logprobs(self, int row, int token, int count):
        """`token` and then the best `count` of a row, each with its log probability."""
        cdef int32_t[MAX_CHOICES] best
        cdef float[MAX_CHOICES] values
        self.model.check_token(token)
        count = max(0, min(count, MAX_CHOICES, self.model.vocab_size))
        cdef float *logits = self.logits(row)
        cdef float total = self.model.compute.scans.top_k(logits, self.model.vocab_size, max(count, 1), best, values)
        if not isfinite(total):
            raise NativeError("its logits are not finite")
        return [(token, logits[token] - total)] + [(best[i], values[i] - total) for i in range(count)]

    def copy_logits(self, int row):
        return np.array(<float[:self.model.vocab_size]>self.logits(row))

    cdef const float *captured(self, size_t index) noexcept:
        """One tap's rows from the last pass; NULL if the graph did not show just one for each token."""
        cdef Tap *tap = &self.taps[index]
        if not (self.rows and self.capturing):
            return NULL
        if tap.native:
            return llama_get_embeddings_layer_inp(self.raw, tap.layer + 1)
        return tap.copied.data() if tap.copied.size() == <size_t>self.rows * self.model.hidden_size else NULL

    def missing_layers(self):
        """The layers whose outputs the last pass did not show."""
        return [self.taps[i].layer for i in range(self.taps.size()) if not self.captured(i)]

    def features(self, rows, layers=None):
        """What was captured for `rows` of the last pass, side by side: of `layers`, or else of every layer."""
        cdef size_t i, at, column = 0, width
        cdef int row
        tapped = [self.taps[i].layer for i in range(self.taps.size())]
        layers = tapped if layers is None else layers
        widths = [self.model.hidden_size if layer in tapped else self.model.state_size for layer in layers]
        result = np.empty((len(rows), sum(widths)), np.float32)
        cdef float[:, ::1] out = result
        cdef const float *source = NULL
        for layer, width in zip(layers, widths):
            if layer in tapped:
                source = self.captured(tapped.index(layer))
                if not source:
                    raise NativeError(f"the last pass did not show the output of layer {layer}")
            elif layer not in (HEAD_STATE, HEAD_STATE_OF_OUTPUTS):
                raise IndexError(f"layer {layer} is not captured")
            for at, row in enumerate(rows):
                if not 0 <= row < self.rows:
                    raise IndexError(f"the last pass had no row {row}")
                memcpy(&out[at, column], source + row * width if layer >= -1 else self.state(row), width * 4)
            column += width
        return result

    cdef const float *state(self, int row) except NULL:
        cdef const float *found = llama_get_embeddings_nextn_ith(self.raw, row) if self.capturing else NULL
        if not found:
            raise NativeError("the last pass did not show the hidden state that a head reads")
        return found

    def truncate(self, int sequence, int length):
        """Keep a sequence's first `length` positions. False, and no change, if the cache cannot."""
        return llama_memory_seq_rm(self.memory, self.checked_id(sequence), length, -1)

    def share(self, int source, int destination, int start, int end):
        """Add the cells of `source` from position `start` up to `end`, or -1, to `destination` too."""
        llama_memory_seq_cp(self.memory, self.checked_id(source), self.checked_id(destination), start, end)

    def clear(self, bint zero=False):
        llama_memory_clear(self.memory, zero)
        self.rows = 0

    def save_cells(self, int sequence, int start, int end):
        """The keys and values of those positions, or None if they are not all to be had."""
        if self.cell_bytes is None or not 0 <= start <= end:
            return None
        cells = np.empty((end - start) * self.cell_bytes, np.uint8)
        cdef uint8_t[::1] data = cells
        cdef uint8_t *first = &data[0] if data.shape[0] else NULL
        return cells if dg_kv_save(self.memory, self.checked_id(sequence), start, end - start, first) else None

    def restore_cells(self, int sequence, int start, vector[int32_t] tokens, int skip, const uint8_t[::1] cells):
        """Add what `save_cells` gave for `tokens`. The sequence ends with the first `skip` of them."""
        cdef int count = tokens.size()
        if self.cell_bytes is None or cells.shape[0] != count * self.cell_bytes or not 0 <= skip < count:
            raise NativeError("the saved cells do not fit its cache")
        cdef const uint8_t *first = &cells[0] if cells.shape[0] else NULL
        self.checked_id(sequence)
        if not dg_kv_restore(self.memory, sequence, start, count, skip, tokens.data(), first, on_placed, <void *>self):
            raise NativeError("its cache has no room for the saved cells")

    def save_state(self, int sequence, bint whole=False):
        """The part of a sequence's state that `truncate` cannot take back, or else all of it."""
        cdef unsigned flags = 0 if whole else RECURRENT_ONLY
        self.checked_id(sequence)
        state = np.empty(llama_state_seq_get_size_ext(self.raw, sequence, flags), np.uint8)
        cdef uint8_t[::1] data = state
        if not llama_state_seq_get_data_ext(self.raw, &data[0], data.shape[0], sequence, flags):
            raise NativeError(take_error() or "its state could not be saved")
        return state

    def restore_state(self, int sequence, const uint8_t[::1] state, bint whole=False):
        cdef unsigned flags = 0 if whole else RECURRENT_ONLY
        self.checked_id(sequence)
        if not llama_state_seq_set_data_ext(self.raw, &state[0], state.shape[0], sequence, flags):
            raise NativeError(take_error() or "its state could not be restored")
