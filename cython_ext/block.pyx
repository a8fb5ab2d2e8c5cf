"""From the block's hidden states to ranked guesses: the head, and each variant's way to choose."""

cimport cython
from libc.math cimport expf, isfinite
from libc.stdint cimport int32_t

from .backbone cimport Backbone
from .ggml_api cimport *
from .graph cimport put
from .kernels cimport top_k
from .ring cimport BLOCK_SLOTS

import numpy as np

cdef enum:
    MAX_CHOICES = 16

# Where one guess lies in the graph's outputs.
cdef struct Guess:
    T logits
    size_t offset
    # DFlash2 ranks its candidates by these scores instead; DSpark may rate its own choice.
    T candidates, scores, confidence


@cython.final
@cython.no_gc
cdef class BlockGraph(Backbone):
    """With `head_rows`, only that many leading rows of the head are scored, and `extra_rows` more
    that each call names."""

    cdef Guess[BLOCK_SLOTS] guesses
    cdef int count
    cdef T extra_ids, extra_logits
    cdef float[::1] row
    # The target id of each entry of `row`.
    cdef int32_t[::1] ids

    def __init__(
        self, compute, spec, tensors, ring, int width, *, bint flash, bint watch=False,
        int head_rows=0, int extra_rows=0,
    ):
        Backbone.__init__(self, compute, spec, tensors, ring, width, flash, watch)
        cdef int i, skip = not spec.sample_from_anchor
        self.count = width - skip
        if self.count < 1:
            raise ValueError("the block has no slot to guess with")
        cdef T h = self.hidden, head = self.weight("head")
        h = ggml_view_2d(self.ctx, h, h.ne[0], self.count, h.nb[1], skip * h.nb[1])
        if head_rows:
            self.extra_ids = self.input(GGML_TYPE_I32, extra_rows, 1)
            self.extra_logits = self.output(self.score(ggml_get_rows(self.ctx, head, self.extra_ids), h))
            head = ggml_view_2d(self.ctx, head, head.ne[0], head_rows, head.nb[1], 0)
        cdef T logits = self.output(self.score(head, h))
        for i in range(self.count):
            self.guesses[i].logits, self.guesses[i].offset = logits, i * logits.nb[1]
        if spec.markov:
            self.add_markov_chain(logits, h)
        elif spec.selector:
            self.add_selector(logits, h)
        self.allocate()
        self.row = np.empty(head.ne[1] + extra_rows, np.float32)
        if spec.draft_vocab_size:
            self.ids = np.frombuffer(tensors["d2t"].read(), np.int32)
        else:
            self.ids = np.arange(self.row.shape[0], dtype=np.int32)

    cdef T score(self, T head, T h) except NULL:
        cdef T z = ggml_mul_mat(self.ctx, head, h)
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

    cdef T target_ids(self, T rows) except NULL:
        return self.pick(self.weight("d2t"), rows) if self.spec.draft_vocab_size else rows

    cdef int add_selector(self, T logits, T h) except -1:
        cdef Ctx c = self.ctx
        cdef T keys = self.linear("selector.hidden", h), previous = self.part(self.tokens, 0, 1)
        cdef T z, rows, key
        cdef Guess *guess
        for i in range(self.count):
            guess = &self.guesses[i]
            z = self.part(logits, i, logits.ne[0])
            rows = ggml_top_k(c, z, min(self.spec.selector.top_k, z.ne[0]))
            guess.candidates = self.output(ggml_cont(c, self.target_ids(rows)))
            key = ggml_get_rows(c, self.weight("selector.predecessor"), previous)
            key = ggml_mul(c, key, self.part(keys, i, keys.ne[0]))
            key = ggml_mul_mat(c, ggml_get_rows(c, self.weight("selector.successor"), guess.candidates), key)
            guess.scores = self.output(ggml_add(c, key, self.pick(z, rows)))
            previous = self.pick(guess.candidates, ggml_argmax(c, guess.scores))
        return 0

    cdef int add_markov_chain(self, T logits, T h) except -1:
        cdef Ctx c = self.ctx
        markov = self.spec.markov
        cdef long rank = markov.rank
        cdef T previous = self.part(self.tokens, 0, 1), state = NULL
        cdef T hidden, e, both, m, z
        for i in range(self.count):
            hidden = self.part(h, i, h.ne[0])
            m = e = ggml_get_rows(c, self.weight("markov.w1"), previous)
            both = ggml_concat(c, hidden, e, 0)
            if markov.kind == "gated":
                m = ggml_mul(c, e, ggml_sigmoid(c, self.linear("markov.gate", both)))
            elif markov.kind == "rnn":
                state = state if state else ggml_scale(c, e, 0)
                m = self.linear("markov.joint", ggml_concat(c, ggml_concat(c, state, e, 0), hidden, 0))
                z = ggml_tanh(c, self.part(m, 1, rank))
                state = ggml_add(c, z, ggml_mul(c, ggml_sub(c, state, z), ggml_sigmoid(c, self.part(m, 0, rank))))
                m = ggml_tanh(c, self.part(m, 2, rank))
            z = self.output(ggml_add(c, self.linear("markov.w2", m), self.part(logits, i, logits.ne[0])))
            self.guesses[i].logits, self.guesses[i].offset = z, 0
            if markov.confidence != "none":
                m = self.linear("confidence", hidden if markov.confidence == "hidden" else both)
                self.guesses[i].confidence = self.output(ggml_sigmoid(c, m))
            previous = self.target_ids(ggml_argmax(c, z))
        return 0

    def propose(self, int anchor, int position, int choices, list extra=None):
        """Each guess's best `choices` as (token, probability), or None if a logit is not finite."""
        self.set_block(anchor, position)
        cdef int i, listed = self.guesses[0].logits.ne[0], extras = 0
        if self.extra_ids:
            extras = min(len(extra), self.extra_ids.ne[0])
            for i in range(self.extra_ids.ne[0]):
                self.ids[listed + i] = extra[i] if i < extras else 0
            put(self.extra_ids, &self.ids[listed])
        self.run()
        ranked = [self.rank(i, extras, min(choices, MAX_CHOICES)) for i in range(self.count)]
        return None if None in ranked else ranked

    cdef list rank(self, int index, int extras, int choices):
        cdef Guess *guess = &self.guesses[index]
        cdef T source = guess.scores if guess.scores else guess.logits
        cdef int i, size = source.ne[0]
        cdef int32_t[::1] ids = self.ids
        ggml_backend_tensor_get(source, &self.row[0], 0 if guess.scores else guess.offset, size * sizeof(float))
        if guess.candidates:
            ids = np.empty(size, np.int32)
            ggml_backend_tensor_get(guess.candidates, &ids[0], 0, size * sizeof(int32_t))
        if extras:
            ggml_backend_tensor_get(self.extra_logits, &self.row[size], index * self.extra_logits.nb[1], extras * sizeof(float))
        cdef int32_t[MAX_CHOICES] best
        cdef float[MAX_CHOICES] values
        choices = max(1, min(choices, size))
        cdef float total = top_k(&self.row[0], size + extras, choices, best, values)
        for i in range(choices):
            values[i] = expf(values[i] - total)
        if guess.confidence:
            ggml_backend_tensor_get(guess.confidence, &values[0], 0, sizeof(float))
        if not (isfinite(total) and isfinite(values[0])):
            return None
        return [(ids[best[i]], values[i]) for i in range(choices)]

    def logits(self):
        """The last block's logits by guess and target id; -Inf for an id that was not scored."""
        cdef int size = self.guesses[0].logits.ne[0]
        result = np.full((self.count, self.weight("embedding").ne[1]), -np.inf, np.float32)
        for i in range(self.count):
            ggml_backend_tensor_get(self.guesses[i].logits, &self.row[0], self.guesses[i].offset, size * sizeof(float))
            result[i, np.asarray(self.ids[:size])] = self.row[:size]
        return result
