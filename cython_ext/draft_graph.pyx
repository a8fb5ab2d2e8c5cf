"""What the draft's two graphs share, and the first of them: target features into the ring."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from .ggml_api cimport *
from .graph cimport put
from .ring cimport Ring

import numpy as np


@cython.no_gc
cdef class DraftGraph(Graph):
    """`tensors` holds the weights by role, and `rope.<layer>`: each frequency's divisor."""

    def __init__(self, compute, spec, dict tensors, int rows, size_t capacity):
        Graph.__init__(self, compute, capacity)
        self.spec, self.tensors, self.rows = spec, tensors, rows
        self.positions = self.input(GGML_TYPE_I32, rows, 1)

    cdef T weight(self, str role) except NULL:
        return (<Tensor?>self.tensors[role]).raw

    cdef T scaled(self, str role, T x) except NULL:
        """`x`, which came from the stored values of `role`, times that matrix's scale."""
        return ggml_mul(self.ctx, x, self.weight(role + "_scale")) if role + "_scale" in self.tensors else x

    cdef T look_up(self, str role, T ids) except NULL:
        return self.scaled(role, ggml_get_rows(self.ctx, self.weight(role), ids))

    cdef T hadamard(self, str role, T x) except NULL:
        """Each block of `x` into the basis of a rotated table, or out of it."""
        cdef T matrix = self.weight(role + "_hadamard")
        cdef T blocks = ggml_reshape_2d(self.ctx, x, matrix.ne[0], ggml_nelements(x) // matrix.ne[0])
        return ggml_reshape_2d(self.ctx, ggml_mul_mat(self.ctx, matrix, blocks), x.ne[0], x.ne[1])

    cdef T embed(self, T ids) except NULL:
        cdef T x = self.look_up("embedding", ids)
        if "embedding_signs" in self.tensors:
            x = ggml_mul(self.ctx, self.hadamard("embedding", x), self.weight("embedding_signs"))
        return ggml_scale(self.ctx, x, self.spec.embedding_scale) if self.spec.embedding_scale != 1 else x

    cdef T linear(self, str role, T x) except NULL:
        x = self.scaled(role, ggml_mul_mat(self.ctx, self.weight(role), x))
        if role + "_bias" in self.tensors:
            x = ggml_add(self.ctx, x, self.weight(role + "_bias"))
        return x

    cdef T norm(self, str role, T x) except NULL:
        return ggml_mul(self.ctx, ggml_rms_norm(self.ctx, x, self.spec.rms_eps), self.weight(role))

    cdef T heads(self, int layer, str role, T x) except NULL:
        """Queries or keys: projected, normalised and rotated."""
        cdef long size = self.spec.head_size
        rope = self.spec.rope_of(self.spec.layers[layer])
        x = self.linear(f"layers.{layer}.{role}", x)
        x = self.norm(f"layers.{layer}.{role}_norm", ggml_reshape_3d(self.ctx, x, size, x.ne[0] // size, self.rows))
        if layer in self.spec.unrotated_layers:
            return x
        # ggml's own YaRN always rounds the ramp's ends, so all scaling comes in as divisors.
        return ggml_rope_ext(
            self.ctx, x, self.positions, self.weight(f"rope.{layer}"), rope.dims, GGML_ROPE_TYPE_NEOX,
            0, rope.theta, 1, 0, rope.yarn.attention_factor if rope.yarn else 1, 32, 1,
        )

    cdef T keys(self, int layer, T x) except NULL:
        x = self.heads(layer, "k", x)
        return ggml_reshape_2d(self.ctx, x, x.ne[0] * x.ne[1], self.rows)

    cdef T values(self, int layer, T x) except NULL:
        cdef long size = self.spec.head_size
        if self.spec.value_from_key:
            x = self.linear(f"layers.{layer}.k", x)
            x = ggml_reshape_3d(self.ctx, x, size, x.ne[0] // size, self.rows)
            x = ggml_rms_norm(self.ctx, x, self.spec.rms_eps)
            x = ggml_reshape_2d(self.ctx, x, x.ne[0] * x.ne[1], self.rows)
        else:
            x = self.linear(f"layers.{layer}.v", x)
        return ggml_scale(self.ctx, x, self.spec.value_scale) if self.spec.value_scale != 1 else x

    cdef T store(self, Tensor cache, T x) except NULL:
        """Write the rows of `x` into a ring's tensor, at `slots`."""
        return ggml_set_rows(self.ctx, cache.raw, x, self.slots)


@cython.final
@cython.no_gc
cdef class FeatureGraph(DraftGraph):
    """Projects `rows` rows of target features to every layer's keys and values."""

    cdef T features
    cdef Ring ring

    def __init__(self, compute, spec, tensors, Ring ring not None, rows):
        captures = len(spec.target_layer_ids)
        DraftGraph.__init__(self, compute, spec, tensors, rows, 48 + 40 * len(spec.layers) + 8 * captures)
        self.ring, self.slots = ring, self.input(GGML_TYPE_I64, rows, 1)
        self.features = self.input(GGML_TYPE_F32, spec.feature_size, rows)
        cdef T x = self.normalise_captures() if spec.laguna or spec.capture_norms else self.features
        x = self.norm("feature_norm", self.linear("fc", x))
        cdef T seen
        for layer in range(len(spec.layers)):
            seen = self.norm(f"layers.{layer}.attn_norm", x) if spec.laguna else x
            ggml_build_forward_expand(self.nodes, self.store(ring.keys[layer], self.keys(layer, seen)))
            ggml_build_forward_expand(self.nodes, self.store(ring.values[layer], self.values(layer, seen)))
        if spec.lattice:
            x = self.linear("lattice.context", x)
            ggml_build_forward_expand(self.nodes, self.store(ring.states[0], x))
        self.allocate()

    cdef T normalise_captures(self) except NULL:
        cdef T part, joined = NULL
        cdef long hidden = self.spec.hidden_size, i
        for i in range(len(self.spec.target_layer_ids)):
            part = ggml_view_2d(
                self.ctx, self.features, hidden, self.rows, self.features.nb[1], i * hidden * sizeof(float)
            )
            part = self.norm(f"capture_norm.{i}", part)
            joined = ggml_concat(self.ctx, joined, part, 0) if joined else part
        return joined

    def append(self, const float[:, ::1] features, const int32_t[::1] positions):
        if not (features.shape[0] == positions.shape[0] == self.rows <= self.ring.capacity
                and features.shape[1] == self.features.ne[0]):
            raise ValueError("the features do not have the graph's shape")
        cdef int64_t[::1] slots = np.empty(self.rows, np.int64)
        for row in range(self.rows):
            slots[row] = self.ring.claim(positions[row])
        put(self.features, &features[0, 0])
        put(self.positions, &positions[0])
        put(self.slots, &slots[0])
        self.run()
