"""The draft's layers over a block for each ring: anchors and masks in, final hidden states out."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from .ggml_api cimport *
from .graph cimport put
from .ring cimport BLOCK_SLOTS, Ring
from .tensors cimport Tensor, wrap

import numpy as np


@cython.no_gc
cdef class Backbone(DraftGraph):
    """The blocks lie one after another. They share each product, and attend to their own rings."""

    def __init__(self, compute, spec, tensors, list rings, int width, bint flash, bint watch):
        if not (0 < width <= BLOCK_SLOTS and rings):
            raise ValueError(f"a block has 1 to {BLOCK_SLOTS} slots")
        taps = min(spec.conv.kernel_size, width) if spec.conv else 0
        capacity = 128 + len(spec.layers) * (128 + 56 * taps) + 56 * width
        if spec.lattice:
            capacity += 160 + 64 * spec.lattice.layer_count
        DraftGraph.__init__(self, compute, spec, tensors, width * len(rings), capacity * len(rings))
        self.rings, self.width, self.flash, self.watched = rings, width, flash, [] if watch else None
        self.spans = [(<Ring?>ring).span() for ring in rings]
        self.tokens = self.input(GGML_TYPE_I32, self.rows, 1)
        self.slots = self.input(GGML_TYPE_I64, width, 1)
        self.masks = [
            {kind: wrap(self.input(GGML_TYPE_F16, span, width), None) for kind in set(spec.layers)}
            for span in self.spans
        ]
        self.mask_values = np.empty(max(self.spans) * width, np.uint16)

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

    cdef T block_rows(self, T x, int block) noexcept:
        """One block's share of the rows of a matrix."""
        cdef long count = x.ne[1] // len(self.rings)
        if count == x.ne[1]:
            return x
        return ggml_view_2d(self.ctx, x, x.ne[0], count, x.nb[1], block * count * x.nb[1])

    cdef T stack(self, T above, T rows) noexcept:
        return ggml_concat(self.ctx, above, rows, 1) if above else rows

    cdef T sublayer(self, int layer, str kind, T x) except NULL:
        name = f"layers.{layer}.{kind}"
        cdef T y = self.norm(f"{name}_norm", x), taps = NULL
        if self.spec.conv:
            taps = self.linear(f"{name}_conv_proj", y)
            y = self.convolve_blocks(y, self.weight(f"{name}_conv_base"), taps, 0)
        y = self.watch(self.attention(layer, y) if kind == "attn" else self.feed_forward(layer, y))
        if taps:
            y = self.convolve_blocks(y, self.weight(f"{name}_conv_base"), taps, 1)
        if self.spec.post_norms:
            y = self.norm(f"{name}_post_norm", y)
        return self.watch(ggml_add(self.ctx, x, y))

    cdef T attention(self, int layer, T x) except NULL:
        cdef Ctx c = self.ctx
        cdef long size = self.spec.head_size
        cdef T q = self.heads(layer, "q", x), k = self.keys(layer, x), v = self.values(layer, x), y = NULL
        q = ggml_reshape_2d(c, q, q.ne[0] * q.ne[1], self.rows)
        for block in range(len(self.rings)):
            y = self.stack(y, self.attend(
                layer, block, self.block_rows(q, block), self.block_rows(k, block), self.block_rows(v, block)
            ))
        if self.spec.laguna:
            x = ggml_softplus(c, self.linear(f"layers.{layer}.head_gate", x))
            y = ggml_reshape_3d(c, y, size, x.ne[0], self.rows)
            y = ggml_mul(c, y, ggml_reshape_3d(c, x, 1, x.ne[0], self.rows))
            y = ggml_reshape_2d(c, y, q.ne[0], self.rows)
        return self.linear(f"layers.{layer}.o", y)

    cdef T attend(self, int layer, int block, T q, T k, T v) except NULL:
        """One block's queries over its own keys and values, and its ring's."""
        cdef Ctx c = self.ctx
        spec, ring, span = self.spec, self.rings[block], self.spans[block]
        cdef long size = spec.head_size
        cdef float scale = spec.attention_scale or spec.head_size ** -0.5
        cdef T mask = (<Tensor>self.masks[block][spec.layers[layer]]).raw
        cdef T sinks = self.weight(f"layers.{layer}.sinks") if spec.sinks else NULL
        q = ggml_permute(c, ggml_reshape_3d(c, q, size, q.ne[0] // size, self.width), 0, 2, 1, 3)
        k = self.cached_heads(self.store(ring.keys[layer], k), span)
        v = self.cached_heads(self.store(ring.values[layer], v), span)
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
        return ggml_reshape_2d(c, y, y.ne[0] * y.ne[1], self.width)

    cdef T cached_heads(self, T cache, long span) except NULL:
        """The ring's slots in use, as (KV head, slot, value)."""
        cdef long size = self.spec.head_size
        if not self.flash and cache.type != GGML_TYPE_F32:
            # Quantised blocks cannot be transposed, and f16 operands would narrow the queries.
            cache = ggml_view_2d(self.ctx, cache, cache.ne[0], span, cache.nb[1], 0)
            cache = ggml_cast(self.ctx, cache, GGML_TYPE_F32)
        cache = ggml_view_3d(
            self.ctx, cache, size, cache.ne[0] // size, span, ggml_row_size(cache.type, size), cache.nb[1], 0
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

    cdef T convolve_blocks(self, T x, T base, T taps, int side) except NULL:
        cdef T y = NULL
        for block in range(len(self.rings)):
            y = self.stack(y, self.convolve(self.block_rows(x, block), base, self.block_rows(taps, block), side))
        return y

    cdef T convolve(self, T x, T base, T taps, int side) except NULL:
        """DFlash2: each slot mixes in earlier ones, by a weight per channel plus one per group."""
        cdef Ctx c = self.ctx
        cdef long size = self.spec.conv.group_size, groups = x.ne[0] // size
        cdef long back, tap, count, kernel = self.spec.conv.kernel_size
        cdef T earlier, fixed, dynamic, term, total = NULL
        for back in range(min(kernel, self.width)):
            tap, count = side * kernel + back, self.width - back
            earlier = ggml_view_3d(c, x, size, groups, count, size * sizeof(float), x.nb[1], 0)
            fixed = ggml_view_2d(c, base, size, groups, size * sizeof(float), tap * base.nb[1])
            dynamic = ggml_view_2d(c, taps, groups, count, taps.nb[1], back * taps.nb[1] + tap * groups * sizeof(float))
            dynamic = ggml_reshape_3d(c, ggml_cont(c, dynamic), 1, groups, count)
            term = ggml_add(c, ggml_mul(c, earlier, fixed), ggml_mul(c, earlier, dynamic))
            term = ggml_reshape_2d(c, term, x.ne[0], count)
            total = ggml_acc(c, total, term, x.nb[1], x.nb[2], x.nb[3], back * x.nb[1]) if total else term
        return total

    cdef int set_blocks(self, list anchors, list starts) except -1:
        if not (len(anchors) == len(starts) == len(self.rings) and self.fits_rings()):
            raise ValueError("the rings do not fit this graph")
        cdef int32_t[::1] tokens = np.full(self.rows, self.spec.mask_token_id, np.int32)
        cdef int32_t[::1] positions = np.empty(self.rows, np.int32)
        cdef int64_t[BLOCK_SLOTS] slots
        cdef int block, row, start
        for block, start in enumerate(starts):
            if not 0 <= anchors[block] < self.weight("embedding").ne[1]:
                raise ValueError("the anchor is outside the vocabulary")
            tokens[block * self.width] = anchors[block]
            for row in range(self.width):
                positions[block * self.width + row], slots[row] = start + row, BLOCK_SLOTS - self.width + row
            for kind, mask in self.masks[block].items():
                window = min(kind.window or 0, 1 << 30)
                (<Ring>self.rings[block]).fill_mask(&self.mask_values[0], start, self.width, window, kind.causal)
                put((<Tensor>mask).raw, &self.mask_values[0])
        put(self.tokens, &tokens[0])
        put(self.positions, &positions[0])
        put(self.slots, slots)
        return 0

    def fits_rings(self):
        """False once a ring has moved to another bucket."""
        return self.spans == [(<Ring>ring).span() for ring in self.rings]

    def peak(self):
        """The largest magnitude among the last block's activations, if they were watched."""
        return float(np.max([np.abs(np.frombuffer(x.read(), np.float32)).max() for x in self.watched]))
