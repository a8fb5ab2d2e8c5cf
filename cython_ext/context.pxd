from libc.stdint cimport int32_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from .ggml_api cimport T, cbool
from .kernels cimport CellOrder, HeadRows, Kernels, head_rows
from .llama_api cimport llama_batch_ext, llama_context, llama_context_params, llama_memory_i, llama_process_type
from .model cimport Model

cdef struct Tap:
    # -1 is the embedding, and one past the last layer is the final norm.
    int layer
    # Where libllama has no tap for the layer, the eval callback copies the node of this name.
    bint native
    string node_name
    vector[float] copied

cdef class Context:
    cdef readonly Model model
    # For a head: it is freed only after this context.
    cdef Context target
    cdef llama_context_params params
    cdef Kernels kernels
    cdef CellOrder cell_order
    cdef llama_context *raw
    cdef llama_memory_i *memory
    cdef llama_batch_ext *batch
    cdef vector[Tap] taps
    # HEAD_STATE or HEAD_STATE_OF_OUTPUTS, if either is captured.
    cdef int head_state
    cdef T embedding, head
    # What the running pass wants of the head.
    cdef head_rows scored
    cdef bint seeking_io, capturing
    cdef readonly int batch_size, sequences
    cdef int outputs
    # The rows of the last pass: each one's position, its segment, and whether it has logits.
    cdef int rows
    cdef vector[int32_t] positions, owners
    cdef vector[char] has_logits
    cdef readonly int snapshots
    cdef readonly bint causal
    # Of one position, or None if its cells cannot be saved.
    cdef readonly object cell_bytes
    # It has an eval callback.
    cdef readonly bint watches
    # Our kernels compute it all, so a row's logits are the same bits in any pass.
    cdef readonly bint exact
    cdef int open(self, Model model, llama_context_params params) except -1
    cdef cbool observe(self, T node, cbool ask) noexcept nogil
    cdef void note_left_to_ggml(self, T node) noexcept nogil
    cdef int process(self, llama_process_type kind) except -1
    cdef int add_row(self, int sequence, long token, int32_t position, bint output) except -1
    cdef int checked_id(self, int sequence) except -1
    cdef float *logits(self, int row) except NULL
    cdef const float *captured(self, size_t index) noexcept
    cdef const float *state(self, int row) except NULL
