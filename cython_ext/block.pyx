"""From the blocks' hidden states to ranked guesses: the head, and each variant's way to choose."""

cimport cython
from libc.math cimport NAN, expf, isfinite
from libc.stdint cimport int32_t
from libc.stdlib cimport calloc, free

from .backbone cimport Backbone
from .ggml_api cimport *
from .graph cimport put
from .lattice cimport Lattice, build_lattice
from .ring cimport Ring
from .tensors cimport Tensor

import numpy as np

cdef enum:
    MAX_CHOICES = 16

# Where one guess lies in the graph's outputs.
cdef struct Guess:
    T logits
    long row
    # DFlash2 and LiLiCorr rank their candidates by these scores instead; DSpark may rate its own choice.
    T candidates, scores, confidence
    # Where a device ranks the logits: the best MAX_CHOICES of each row, and their probabilities.
    T best, probabilities


cdef void read_row(T tensor, long row, void *to) noexcept:
    ggml_backend_tensor_get(tensor, to, row * tensor.nb[1], tensor.ne[0] * tensor.nb[0])


@cython.final
@cython.no_gc
cdef class BlockGraph(Backbone):
    """With `head_rows`, only that many leading rows of the head are scored, and `extra_rows` more
    that each call names. With `rank_on_device`, only each guess's best choices leave the graph."""

    # `count` for each block.
    cdef Guess *guesses
    cdef int count
    # A row of ids for each block, and for each guess their logits.
    cdef T extra_ids, extra_logits
    # For LiLiCorr: the slot of each ring's newest row.
    cdef T newest
    cdef float[::1] row
    # The target id of each entry of `row`.
    cdef int32_t[::1] ids

    def __init__(
        self, compute, spec, tensors, list rings, int width, *, bint flash, bint watch=False,
        int head_rows=0, int extra_rows=0, bint rank_on_device=False,
    ):
        # LiLiCorr's scorer reads a whole block, however few of its guesses are wanted.
        Backbone.__init__(self, compute, spec, tensors, rings, spec.block_size if spec.lattice else width, flash, watch)
        cdef int i, block, skip = not spec.sample_from_anchor
        self.count = min(width, self.width) - skip
        if self.count < 1:
            raise ValueError("the block has no slot to guess with")
        self.guesses = <Guess *>calloc(len(rings) * self.count, sizeof(Guess))
        if not self.guesses:
            raise MemoryError
        cdef T h = NULL, head = self.weight("head"), rows
        for block in range(len(rings)):
            rows = self.block_rows(self.hidden, block)
            rows = ggml_view_2d(self.ctx, rows, rows.ne[0], self.width - skip, rows.nb[1], skip * rows.nb[1])
            h = self.stack(h, rows)
        if head_rows:
            self.add_extra_rows(head, h, extra_rows)
            head = ggml_view_2d(self.ctx, head, head.ne[0], head_rows, head.nb[1], 0)
        cdef T logits = self.output(self.score(head, h))
        if spec.lattice:
            self.newest = self.input(GGML_TYPE_I32, len(rings), 1)
        cdef Guess *guesses
        for block in range(len(rings)):
            guesses = self.guesses + block * self.count
            for i in range(self.count):
                guesses[i].logits, guesses[i].row = logits, block * (self.width - skip) + i
            if spec.markov:
                self.add_markov_chain(block, guesses, self.block_rows(logits, block), self.block_rows(h, block))
            elif spec.selector:
                self.add_selector(block, guesses, self.block_rows(logits, block), self.block_rows(h, block))
            elif spec.lattice:
                self.add_lattice(block, guesses, self.block_rows(logits, block), self.block_rows(h, block))
        if rank_on_device and not (spec.selector or spec.lattice or head_rows):
            self.add_ranking()
        self.allocate()
        self.row = np.empty(head.ne[1] + extra_rows, np.float32)
        if spec.draft_vocab_size:
            self.ids = np.frombuffer(tensors["d2t"].read(), np.int32)
        else:
            self.ids = np.arange(self.row.shape[0], dtype=np.int32)

    def __dealloc__(self):
        free(self.guesses)

    cdef int add_extra_rows(self, T head, T h, int count) except -1:
        self.extra_ids = self.input(GGML_TYPE_I32, count, len(self.rings))
        cdef T rows
        for block in range(len(self.rings)):
            rows = ggml_get_rows(self.ctx, head, self.part(self.extra_ids, block, count))
            self.extra_logits = self.stack(self.extra_logits, self.score(rows, self.block_rows(h, block)))
        self.output(self.extra_logits)
        return 0

    cdef T score(self, T head, T h) except NULL:
        if "head_signs" in self.tensors:
            h = self.hadamard("head", ggml_mul(self.ctx, h, self.weight("head_signs")))
        cdef T z = self.scaled("head", ggml_mul_mat(self.ctx, head, h))
        if self.spec.logit_scale != 1:
            z = ggml_scale(self.ctx, z, self.spec.logit_scale)
        if cap := self.spec.softcap:
            z = ggml_scale(self.ctx, ggml_tanh(self.ctx, ggml_scale(self.ctx, z, 1 / cap)), cap)
        return z

    cdef T part(self, T x, long index, long size) noexcept:
        return ggml_view_1d(self.ctx, x, size, index * size * sizeof(float))

    cdef T pick(self, T vector, T indices) noexcept:
        vector = ggml_reshape_2d(self.ctx, vector, 1, vector.ne[0])
        return ggml_reshape_1d(self.ctx, ggml_get_rows(self.ctx, vector, indices), indices.ne[0])

    cdef T largest(self, T scores) except NULL:
        # CUDA's argmax of NaNs is -1, and the next guess would read that row of a table.
        if self.compute.has_devices:
            scores = ggml_clamp(self.ctx, scores, -1e38, 1e38)
        return ggml_argmax(self.ctx, scores)

    cdef T target_ids(self, T rows) except NULL:
        return self.pick(self.weight("d2t"), rows) if self.spec.draft_vocab_size else rows

    cdef int add_ranking(self) except -1:
        cdef Ctx c = self.ctx
        cdef T z = NULL, best = NULL, probabilities = NULL
        for i in range(len(self.rings) * self.count):
            if self.guesses[i].logits != z:
                z = self.guesses[i].logits
                best = self.output(ggml_top_k(c, z, min(MAX_CHOICES, z.ne[0])))
                probabilities = ggml_reshape_3d(c, ggml_soft_max(c, z), 1, z.ne[0], z.ne[1])
                probabilities = self.output(ggml_get_rows(c, probabilities, best))
            self.guesses[i].best, self.guesses[i].probabilities = best, probabilities
        return 0

    cdef int add_selector(self, int block, Guess *guesses, T logits, T h) except -1:
        cdef Ctx c = self.ctx
        cdef T keys = self.linear("selector.hidden", h), previous = self.part(self.tokens, block * self.width, 1)
        cdef T z, rows, key
        cdef Guess *guess
        for i in range(self.count):
            guess = &guesses[i]
            z = self.part(logits, i, logits.ne[0])
            rows = ggml_top_k(c, z, min(self.spec.selector.top_k, z.ne[0]))
            guess.candidates = self.output(ggml_cont(c, self.target_ids(rows)))
            key = self.look_up("selector.predecessor", previous)
            key = ggml_mul(c, key, self.part(keys, i, keys.ne[0]))
            key = ggml_mul_mat(c, self.look_up("selector.successor", guess.candidates), key)
            guess.scores = self.output(ggml_add(c, key, self.pick(z, rows)))
            previous = self.pick(guess.candidates, self.largest(guess.scores))
        return 0

    cdef int add_lattice(self, int block, Guess *guesses, T logits, T h) except -1:
        cdef Ctx c = self.ctx
        cdef long kept = self.spec.lattice.top_k
        cdef Lattice lattice
        cdef T states = (<Tensor>self.rings[block].states[0]).raw
        build_lattice(self, logits, h, ggml_get_rows(c, states, self.part(self.newest, block, 1)), &lattice)
        cdef T previous = lattice.start, scores
        for i in range(self.count):
            scores = ggml_mul_mat(c, self.slot_rows(lattice.incoming, i, kept), previous)
            guesses[i].scores = self.output(ggml_scale(c, scores, self.spec.lattice.logit_scale))
            guesses[i].candidates = self.output(ggml_cont(c, self.part(lattice.ids, i, kept)))
            previous = ggml_get_rows(c, self.slot_rows(lattice.outgoing, i, kept), self.largest(guesses[i].scores))
        return 0

    cdef T slot_rows(self, T x, long slot, long count) noexcept:
        return ggml_view_2d(self.ctx, x, x.ne[0], count, x.nb[1], slot * count * x.nb[1])

    cdef T recur(self, T *state, T e, T hidden) except NULL:
        """One step of the recurrent Markov head. `state` starts as NULL, which stands for zeros."""
        cdef Ctx c = self.ctx
        cdef long rank = self.spec.markov.rank
        cdef T old = state[0] if state[0] else ggml_scale(c, e, 0)
        cdef T joint = self.linear("markov.joint", ggml_concat(c, ggml_concat(c, old, e, 0), hidden, 0))
        cdef T fresh = ggml_tanh(c, self.part(joint, 1, rank))
        state[0] = ggml_add(c, fresh, ggml_mul(c, ggml_sub(c, old, fresh), ggml_sigmoid(c, self.part(joint, 0, rank))))
        return ggml_tanh(c, self.part(joint, 2, rank))

    cdef int add_markov_chain(self, int block, Guess *guesses, T logits, T h) except -1:
        cdef Ctx c = self.ctx
        markov = self.spec.markov
        cdef T previous = self.part(self.tokens, block * self.width, 1), state = NULL
        cdef T hidden, e, both, m, z
        if markov.kind == "rnn" and not self.spec.sample_from_anchor:
            # Training steps through the anchor's slot even where that makes no guess.
            self.recur(&state, self.look_up("markov.w1", previous), self.part(self.hidden, block * self.width, h.ne[0]))
        for i in range(self.count):
            hidden = self.part(h, i, h.ne[0])
            m = e = self.look_up("markov.w1", previous)
            both = ggml_concat(c, hidden, e, 0)
            if markov.kind == "gated":
                m = ggml_mul(c, e, ggml_sigmoid(c, self.linear("markov.gate", both)))
            elif markov.kind == "rnn":
                m = self.recur(&state, e, hidden)
            z = self.output(ggml_add(c, self.linear("markov.w2", m), self.part(logits, i, logits.ne[0])))
            guesses[i].logits, guesses[i].row = z, 0
            if markov.confidence != "none":
                m = self.linear("confidence", hidden if markov.confidence == "hidden" else both)
                guesses[i].confidence = self.output(ggml_sigmoid(c, m))
            previous = self.target_ids(self.largest(z))
        return 0

    def propose(self, list anchors, list positions, int choices, list extra=None):
        """For each block, each guess's best `choices` as (token, probability); or None if one of
        its logits is not finite. `extra` lists each block's extra rows of the head."""
        self.set_blocks(anchors, positions)
        cdef int i, block, listed = self.guesses[0].logits.ne[0], extras = 0
        cdef int32_t[::1] newest
        cdef int32_t[:, ::1] extra_ids
        if self.newest:
            newest = np.array([(<Ring>ring).newest() for ring in self.rings], np.int32)
            put(self.newest, &newest[0])
        if self.extra_ids:
            extra_ids = np.zeros((len(self.rings), self.extra_ids.ne[0]), np.int32)
            for block in range(len(self.rings)):
                for i in range(min(len(extra[block]), self.extra_ids.ne[0])):
                    extra_ids[block, i] = extra[block][i]
            put(self.extra_ids, &extra_ids[0, 0])
        self.run()
        blocks, choices = [], max(1, min(choices, MAX_CHOICES))
        for block in range(len(self.rings)):
            if self.extra_ids:
                extras = min(len(extra[block]), self.extra_ids.ne[0])
                self.ids[listed:] = extra_ids[block]
            ranked = [self.rank(block * self.count + i, extras, choices) for i in range(self.count)]
            blocks.append(None if None in ranked else ranked)
        return blocks

    cdef list rank(self, int index, int extras, int choices):
        cdef Guess *guess = &self.guesses[index]
        ranked = self.read_ranking(guess)[:choices] if guess.best else self.rank_scores(index, extras, choices)
        cdef float first = ranked[0][1]
        if guess.confidence and isfinite(first):
            ggml_backend_tensor_get(guess.confidence, &first, 0, sizeof(float))
        return [(ranked[0][0], first), *ranked[1:]] if isfinite(first) else None

    cdef list read_ranking(self, Guess *guess):
        cdef int32_t[MAX_CHOICES] best
        cdef float[MAX_CHOICES] probabilities
        read_row(guess.best, guess.row, best)
        ggml_backend_tensor_get(guess.probabilities, probabilities, guess.row * guess.best.nb[1], guess.best.nb[1])
        # ggml's top k come in no order.
        order = sorted([(-probabilities[i], best[i]) for i in range(guess.best.ne[0])])
        return [(self.ids[<int>row], -negated) for negated, row in order]

    cdef list rank_scores(self, int index, int extras, int choices):
        cdef Guess *guess = &self.guesses[index]
        cdef T source = guess.scores if guess.scores else guess.logits
        cdef int size = source.ne[0]
        cdef int32_t[::1] ids = self.ids
        read_row(source, 0 if guess.scores else guess.row, &self.row[0])
        if guess.candidates:
            ids = np.empty(size, np.int32)
            read_row(guess.candidates, 0, &ids[0])
        if extras:
            read_row(self.extra_logits, index, &self.row[size])
        cdef int32_t[MAX_CHOICES] best
        cdef float[MAX_CHOICES] values
        choices = min(choices, size)
        cdef float total = self.compute.scans.top_k(&self.row[0], size + extras, choices, best, values)
        return [(ids[best[i]], expf(values[i] - total) if isfinite(total) else NAN) for i in range(choices)]

    def logits(self):
        """The first block's latest logits by guess and target id; -Inf for an id that was not scored."""
        cdef int size = self.guesses[0].logits.ne[0]
        result = np.full((self.count, self.weight("embedding").ne[1]), -np.inf, np.float32)
        for i in range(self.count):
            read_row(self.guesses[i].logits, self.guesses[i].row, &self.row[0])
            result[i, np.asarray(self.ids[:size])] = self.row[:size]
        return result
