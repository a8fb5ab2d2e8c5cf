"""Graphs of one matrix product, attention, convolution or recurrence, to check and to time the kernels."""

from .compute cimport Compute
from .ggml_api cimport *
from .graph cimport Graph
from .tensors cimport Tensor

import numpy as np


cdef tuple evaluate(Graph graph, T node):
    graph.output(node)
    graph.allocate()
    graph.run()
    result = np.empty((node.ne[2], node.ne[1], node.ne[0]), np.float32)
    cdef float[:, :, ::1] values = result
    ggml_backend_tensor_get(node, &values[0, 0, 0], 0, ggml_nbytes(node))
    return result, node.op == GGML_OP_CUSTOM


def multiply(Compute compute, Tensor weights not None, Tensor x not None, Tensor experts=None):
    """`x` times `weights` transposed, and whether our kernel computed it."""
    cdef Graph graph = Graph(compute, 16)
    if experts is None:
        return evaluate(graph, ggml_mul_mat(graph.ctx, weights.raw, x.raw))
    return evaluate(graph, ggml_mul_mat_id(graph.ctx, weights.raw, x.raw, experts.raw))


def attend(
    Compute compute, Tensor q not None, Tensor k not None, Tensor v not None, Tensor mask not None,
    float scale, float softcap, Tensor sinks,
):
    """Attention for (head, row, size) queries, and whether our kernel computed it.

    Keys and values are (cell, head, size), as in libllama's cache.
    """
    cdef Graph graph = Graph(compute, 16)
    cdef T keys = ggml_permute(graph.ctx, k.raw, 0, 2, 1, 3)
    cdef T values = ggml_permute(graph.ctx, v.raw, 0, 2, 1, 3)
    cdef T node = ggml_flash_attn_ext(graph.ctx, q.raw, keys, values, mask.raw, scale, 0, softcap)
    if sinks is not None:
        ggml_flash_attn_ext_add_sinks(node, sinks.raw)
    return evaluate(graph, node)


def convolve(Compute compute, Tensor x not None, Tensor weights not None):
    """(sequence, channel, time) inputs to (sequence, row, channel), and whether our kernel computed it."""
    cdef Graph graph = Graph(compute, 16)
    return evaluate(graph, ggml_ssm_conv(graph.ctx, x.raw, weights.raw))


def recur(
    Compute compute, Tensor q not None, Tensor k not None, Tensor v not None, Tensor log_decay not None,
    Tensor beta not None, Tensor state not None, int snapshots,
):
    """The gated delta rule over (row, head, size) tensors: its outputs and then its snapshots, the
    newest first. And whether our kernel computed it."""
    cdef Graph graph = Graph(compute, 16)
    return evaluate(
        graph, ggml_gated_delta_net(graph.ctx, q.raw, k.raw, v.raw, log_decay.raw, beta.raw, state.raw, snapshots)
    )
