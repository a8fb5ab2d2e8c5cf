"""The draft's layers over one block: the anchor and masks in, final hidden states out."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from .ggml_api cimport *
from .graph cimport put
from .ring cimport BLOCK_SLOTS
from .tensors cimport Tensor, wrap

import numpy as np


@cython.no_gc
cdef class Backbone(DraftGraph):
    def __init__(self, compute, spec, tensors, ring, int width, bint flash, bint watch):
        if not 0 < width <= BLOCK_SLOTS:
            raise ValueError(f"a block has 1 to {BLOCK_SLOTS} slots")
        taps = min(spec.conv.kernel_size, width) if spec.conv else 0
        capacity = 128 + len(spec.layers) * (112 + 56 * taps) + 48 * width
        if spec.lattice:
            capacity += 160 + 64 * spec.lattice.layer_count
        DraftGraph.__init__(self, compute, spec, tensors, ring, width, capacity)
        self.span, self.flash, self.watched = self.ring.span(), flash, [] if watch else None
        self.tokens = self.input(GGML_TYPE_I32, width, 1)
        self.masks = {kind: wrap(self.input(GGML_TYPE_F16, self.span, width), None) for kind in set(spec.layers)}
        self.mask_values = np.empty(self.span * width, np.uint16)

        cdef T x = self.embed(self.tokens)
        for layer in range(len(spec.layers)):
            x = self.sublayer(layer, "ffn", self.sublayer(layer, "attn", x))
            if spec.layer_scales:
                x = ggml_mul(self.ctx, x, self.weight(f"layers.{layer}.output_scale"))
        self.hidden = self.norm("final_norm", x)

    cdef T watch(self, T x) except NULL:
        if self.watched is not None:
            self.watched.append(wrap(self.output(x), None))
        return x

    cdef T sublayer(self, int layer, str kind, T x) except NULL:
        name = f"layers.{layer}.{kind}"
        cdef T y = self.norm(f"{name}_norm", x), taps = NULL
        if self.spec.conv:
            taps = self.linear(f"{name}_conv_proj", y)
            y = self.convolve(y, self.weight(f"{name}_conv_base"), taps, 0)
        y = self.watch(self.attention(layer, y) if kind == "attn" else self.feed_forward(layer, y))
        if taps:
            y = self.convolve(y, self.weight(f"{name}_conv_base"), taps, 1)
        if self.spec.post_norms:
            y = self.norm(f"{name}_post_norm", y)
        return self.watch(ggml_add(self.ctx, x, y))

    cdef T attention(self, int layer, T x) except NULL:
        cdef Ctx c = self.ctx
        spec = self.spec
        cdef float scale = spec.attention_scale or spec.head_size ** -0.5
        cdef T mask = (<Tensor>self.masks[spec.layers[layer]]).raw
        cdef T sinks = self.weight(f"layers.{layer}.sinks") if spec.sinks else NULL
        cdef T q = ggml_permute(c, self.heads(layer, "q", x), 0, 2, 1, 3)
        cdef T k = self.cached_heads(self.store_keys(layer, x))
        cdef T v = self.cached_heads(self.store_values(layer, x))
        cdef T y
        if self.flash:
            y = ggml_flash_attn_ext(c, q, k, v, mask, scale, 0, 0)
            ggml_flash_attn_ext_add_sinks(y, sinks)
            ggml_prec_set_acc(y, GGML_PREC_F32)
        else:
            y = ggml_soft_max_ext(c, ggml_mul_mat(c, k, q), mask, scale, 0)
            ggml_soft_max_add_sinks(y, sinks)
            y = ggml_mul_mat(c, ggml_cont(c, ggml_permute(c, v, 1, 0, 2, 3)), y)
            y = ggml_cont(c, ggml_permute(c, y, 0, 2, 1, 3))
        if spec.laguna:
            x = ggml_softplus(c, self.linear(f"layers.{layer}.head_gate", x))
            y = ggml_mul(c, y, ggml_reshape_3d(c, x, 1, x.ne[0], self.rows))
        return self.linear(f"layers.{layer}.o", ggml_reshape_2d(c, y, y.ne[0] * y.ne[1], self.rows))

    cdef T cached_heads(self, T cache) except NULL:
        """The ring's slots in use, as (KV head, slot, value)."""
        cdef long size = self.spec.head_size
        if not self.flash and cache.type != GGML_TYPE_F32:
            # Quantised blocks cannot be transposed, and f16 operands would narrow the queries.
            cache = ggml_view_2d(self.ctx, cache, cache.ne[0], self.span, cache.nb[1], 0)
            cache = ggml_cast(self.ctx, cache, GGML_TYPE_F32)
        cache = ggml_view_3d(
            self.ctx, cache, size, cache.ne[0] // size, self.span, ggml_row_size(cache.type, size), cache.nb[1], 0
        )
        return ggml_permute(self.ctx, cache, 0, 2, 1, 3)

    cdef T feed_forward(self, int layer, T x) except NULL:
        cdef T gate = self.linear(f"layers.{layer}.gate", x), up = self.linear(f"layers.{layer}.up", x)
        if self.spec.activation == "silu":
            x = ggml_swiglu_split(self.ctx, gate, up)
        elif self.spec.activation == "gelu":
            x = ggml_geglu_erf_split(self.ctx, gate, up)
        else:
            x = ggml_geglu_split(self.ctx, gate, up)
        return self.linear(f"layers.{layer}.down", self.watch(x))

    cdef T convolve(self, T x, T base, T taps, int side) except NULL:
        """DFlash2: each slot mixes in earlier ones, by a weight per channel plus one per group."""
        cdef Ctx c = self.ctx
        cdef long size = self.spec.conv.group_size, groups = x.ne[0] // size
        cdef long back, tap, count, kernel = self.spec.conv.kernel_size
        cdef T earlier, fixed, dynamic, term, total = NULL
        for back in range(min(kernel, self.rows)):
            tap, count = side * kernel + back, self.rows - back
            earlier = ggml_view_3d(c, x, size, groups, count, size * sizeof(float), x.nb[1], 0)
            fixed = ggml_view_2d(c, base, size, groups, size * sizeof(float), tap * base.nb[1])
            dynamic = ggml_view_2d(c, taps, groups, count, taps.nb[1], back * taps.nb[1] + tap * groups * sizeof(float))
            dynamic = ggml_reshape_3d(c, ggml_cont(c, dynamic), 1, groups, count)
            term = ggml_add(c, ggml_mul(c, earlier, fixed), ggml_mul(c, earlier, dynamic))
            term = ggml_reshape_2d(c, term, x.ne[0], count)
            total = ggml_acc(c, total, term, x.nb[1], x.nb[2], x.nb[3], back * x.nb[1]) if total else term
        return total

    cdef int set_block(self, int anchor, int position) except -1:
        if not 0 <= anchor < self.weight("embedding").ne[1] or self.span != self.ring.span():
            raise ValueError("the anchor or the ring does not fit this graph")
        cdef int32_t[BLOCK_SLOTS] tokens, positions
        cdef int64_t[BLOCK_SLOTS] slots
        cdef int row, mask_token = self.spec.mask_token_id
        for row in range(self.rows):
            tokens[row] = mask_token if row else anchor
            positions[row], slots[row] = position + row, BLOCK_SLOTS - self.rows + row
        put(self.tokens, tokens)
        put(self.positions, positions)
        put(self.slots, slots)
        for kind, mask in self.masks.items():
            self.ring.fill_mask(&self.mask_values[0], position, self.rows, min(kind.window or 0, 1 << 30), kind.causal)
            put((<Tensor>mask).raw, &self.mask_values[0])
        return 0

    def fits_ring(self):
        """False once the ring has moved to another bucket."""
        return self.span == self.ring.span()

    def peak(self):
        """The largest magnitude among the last block's activations, if they were watched."""
        return float(np.max([np.abs(np.frombuffer(x.read(), np.float32)).max() for x in self.watched]))
