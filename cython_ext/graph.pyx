"""A ggml graph with its own scheduler and memory: built and allocated once, run many times."""

cimport cython

from .ggml_api cimport *
from .kernels cimport Kernels

from ..formats.errors import NativeError
from .compute import take_error


cdef cbool offer_to_kernels(T node, cbool ask, void *kernels) noexcept nogil:
    if <Kernels>kernels is not None:
        (<Kernels>kernels).take_over(node)
    return False


cdef void put(T tensor, const void *data) noexcept nogil:
    """Fill an input. One that no node reads has no memory."""
    if tensor.buffer:
        ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor))


@cython.no_gc
cdef class Graph:
    def __init__(self, Compute compute not None, size_t capacity):
        cdef size_t size = capacity * ggml_tensor_overhead() + ggml_graph_overhead_custom(capacity, False)
        self.compute = compute
        self.ctx = ggml_init(ggml_init_params(size, NULL, True))
        self.nodes = ggml_new_graph_custom(self.ctx, capacity, False)
        self.scheduler = ggml_backend_sched_new(
            compute.backends, NULL, compute.backend_count, capacity, False, False
        )
        if compute.kernels is not None or compute.remote:
            ggml_backend_sched_set_eval_callback(self.scheduler, offer_to_kernels, <void *>compute.kernels)

    def __dealloc__(self):
        ggml_backend_sched_free(self.scheduler)
        ggml_free(self.ctx)

    cdef T input(self, ggml_type kind, long columns, long rows) noexcept:
        cdef T tensor = ggml_new_tensor_2d(self.ctx, kind, columns, rows)
        ggml_set_input(tensor)
        return tensor

    cdef T output(self, T tensor) noexcept:
        ggml_set_output(tensor)
        ggml_build_forward_expand(self.nodes, tensor)
        return tensor

    cdef int allocate(self) except -1:
        if not ggml_backend_sched_alloc_graph(self.scheduler, self.nodes):
            raise MemoryError
        return 0

    cdef int run(self) except -1:
        cdef ggml_status status
        with nogil:
            status = ggml_backend_sched_graph_compute(self.scheduler, self.nodes)
        if status != GGML_STATUS_SUCCESS:
            raise NativeError(take_error() or "the graph did not run")
        return 0
