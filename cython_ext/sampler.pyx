"""Choosing the target's token from a row of its logits."""

cimport cython
from libc.math cimport INFINITY, isfinite, log
from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.stdio cimport FILE, fclose, fgets, rewind, tmpfile
from libcpp.vector cimport vector
from posix.stdio cimport fileno
from posix.time cimport CLOCK_THREAD_CPUTIME_ID, clock_gettime, timespec
from posix.unistd cimport close, dup, dup2

from .context cimport Context
from .kernels cimport Scans
from .llama_api cimport *
from .model cimport Model

from ..formats.errors import DFlashError, NativeError
from .compute import take_error

# libllama's matcher keeps every way to parse the text, and cannot be interrupted. A token usually
# takes it microseconds. In an ambiguous grammar each can take many times as long as the last.
cdef double SLOWEST_ADVANCE = 0.1


cdef extern from *:
    int leading_zeros "__builtin_clzll"(uint64_t) nogil


cdef inline uint64_t scramble(uint64_t bits) noexcept nogil:
    """A step of SplitMix64."""
    bits += 0x9E3779B97F4A7C15ULL
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return bits ^ (bits >> 31)


cdef inline uint64_t luck(uint64_t stream, int32_t token) noexcept nogil:
    """Random bits for one token, never all zero."""
    return scramble(stream + <uint64_t>token * 0x9E3779B97F4A7C15ULL) | 1


cdef inline double gumbel(uint64_t bits) noexcept nogil:
    """The smaller `bits`, the larger. With n leading zeros it is below (n + 1) ln 2."""
    return -log(-log(1 - ((bits >> 12) + 0.5) / 4503599627370496.0))


cdef double thread_seconds() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef long luckiest(const llama_token_data_array *row, uint64_t stream) noexcept nogil:
    """The index of the largest logit, once each has its noise."""
    cdef double noisy, best = -INFINITY
    cdef long chosen = -1
    cdef uint64_t bits
    cdef size_t i
    for i in range(row.size):
        bits = luck(stream, row.data[i].id)
        # Most tokens cannot win, which shows without the two logarithms.
        if row.data[i].logit + (leading_zeros(bits) + 1) * 0.7 > best:
            noisy = row.data[i].logit + gumbel(bits)
            if noisy > best:
                best, chosen = noisy, i
    return chosen


cdef llama_sampler *parse_grammar(Model model, bytes text) except NULL:
    """libllama prints a syntax error and the whole grammar to stderr, so that is diverted."""
    cdef llama_sampler *grammar
    cdef char[200] printed
    printed[0] = 0
    take_error()
    cdef int terminal = dup(2)
    cdef FILE *diverted = tmpfile() if terminal >= 0 else NULL
    if diverted:
        dup2(fileno(diverted), 2)
    try:
        grammar = llama_sampler_init_grammar(model.vocab, text, "root")
    finally:
        if diverted:
            dup2(terminal, 2)
            rewind(diverted)
            fgets(printed, sizeof(printed), diverted)
            fclose(diverted)
        close(terminal)
    if not grammar:
        cause = (<bytes>printed).decode(errors="replace").partition("parsing grammar:")[2].strip()
        raise NativeError(cause or take_error())
    return grammar


@cython.final
@cython.no_gc
cdef class Sampler:
    """Draws by the Gumbel-max trick, with noise that only the seed, the position and the token decide.

    So a seed's text does not depend on the draft, and a draft can guess with the same noise.

    It appends to `text` and `logprobs`. No signal is handled in between, so they always agree.
    """

    cdef Model model
    cdef list text
    cdef object guide
    cdef llama_sampler *chain
    cdef llama_sampler *grammar
    cdef bint greedy
    cdef uint64_t seed
    cdef double temperature
    cdef vector[llama_token_data] candidates
    cdef vector[int32_t] biased
    cdef vector[float] biases, adjusted
    # The text cannot end while it is shorter than this.
    cdef Py_ssize_t min_length
    # How many alternatives go with each logprob, or -1 for no logprobs.
    cdef int alternatives
    cdef readonly list logprobs
    # Whether the last token ends an answer.
    cdef readonly bint ended

    def __cinit__(
        self, Model model not None, options, unsigned seed, list text not None, Py_ssize_t max_length,
        guide=None, Py_ssize_t min_tokens=0,
    ):
        self.model, self.text, self.guide = model, text, guide
        self.seed, self.temperature = scramble(seed), options.temperature
        self.min_length = len(text) + min_tokens
        self.alternatives, self.logprobs = -1 if options.logprobs is None else options.logprobs, []
        for token, bias in (options.logit_bias or {}).items():
            model.check_token(token)
            self.biased.push_back(token)
            self.biases.push_back(bias)
        self.chain = llama_sampler_chain_init(llama_sampler_chain_default_params())
        penalties = options.repeat_penalty, options.frequency_penalty, options.presence_penalty
        # libllama allocates all of the window at once.
        window = min(options.penalty_window, max_length)
        penalises = window > 0 and penalties != (1, 0, 0)
        self.greedy = options.temperature == 0 and not penalises
        if penalises:
            self.add(llama_sampler_init_penalties(model.vocab_size, window, penalties[0], penalties[1], penalties[2]))
            for token in text[-window:]:
                llama_sampler_accept(self.chain, token)
        if options.temperature == 0:
            self.add(llama_sampler_init_greedy())
        else:
            self.add(llama_sampler_init_top_k(min(options.top_k, model.vocab_size)))
            self.add(llama_sampler_init_top_p(options.top_p, 1))
            self.add(llama_sampler_init_min_p(options.min_p, 1))
            self.add(llama_sampler_init_temp(options.temperature))
        if options.grammar is not None:
            self.grammar = parse_grammar(model, options.grammar.encode())

    def __dealloc__(self):
        llama_sampler_free(self.chain)
        llama_sampler_free(self.grammar)

    def close(self):
        """Let go of the model."""
        self.model = self.guide = None

    cdef void add(self, llama_sampler *step) noexcept:
        llama_sampler_chain_add(self.chain, step)

    def noise(self, Py_ssize_t position, list tokens):
        """What the draw at `position` adds to the logit of each of `tokens`, less its mean."""
        cdef uint64_t stream = scramble(self.seed + position)
        return [self.temperature * (gumbel(luck(stream, token)) - 0.5772) for token in tokens]

    def choose(self, Context context not None, int row):
        """Add the next token to the text, and return it."""
        if self.model is None:
            raise ValueError("the sampler is closed")
        cdef float *logits = context.logits(row)
        cdef int32_t count = 0, token = -1
        cdef const int32_t *suppressed = llama_vocab_get_suppress_tokens(self.model.vocab, &count)
        for i in range(count):
            if 0 <= suppressed[i] < self.model.vocab_size:
                logits[suppressed[i]] = -INFINITY
        cdef Scans scans = self.model.compute.scans
        cdef float best
        if self.greedy:
            token = scans.argmax(logits, self.model.vocab_size)
            best = logits[token]
        else:
            best = scans.top_k(logits, self.model.vocab_size, 1, &token, &best)
        if not isfinite(best):
            raise NativeError("its logits are not finite")
        cdef bytes mask = None if self.guide is None else self.guide.mask()
        banned = [] if self.guide is None else self.guide.banned()
        if len(self.text) < self.min_length:
            banned = [*banned, *self.model.end_tokens]
        if mask is not None or banned or self.biased.size():
            logits = self.adjust(logits, mask, banned)
            token = scans.argmax(logits, self.model.vocab_size)
            if logits[token] == -INFINITY:
                raise DFlashError("logit_bias", "it leaves no token to choose", "Ban fewer tokens.")
        if not (self.greedy and self.allows(token)):
            token = self.draw(logits)
        cdef bint ends = self.model.ends_text(token)
        if self.grammar:
            self.advance_grammar(token)
        llama_sampler_accept(self.chain, token)
        if self.alternatives >= 0:
            self.logprobs.append(context.logprobs(row, token, self.alternatives))
        self.text.append(token)
        self.ended = ends
        return token

    cdef float *adjust(self, const float *logits, bytes mask, list banned) except NULL:
        """A biased and masked copy. Logprobs are read from the original."""
        cdef size_t i
        cdef const uint8_t *allowed
        self.adjusted.assign(logits, logits + self.model.vocab_size)
        cdef float *copy = self.adjusted.data()
        for i in range(self.biased.size()):
            copy[self.biased[i]] += self.biases[i]
        if mask is not None:
            allowed = mask
            for i in range(self.adjusted.size()):
                if not allowed[i >> 3] >> (i & 7) & 1:
                    copy[i] = -INFINITY
        else:
            # Not under a mask, which may leave nothing but the end.
            for i in banned:
                copy[i] = -INFINITY
        return copy

    cdef int advance_grammar(self, int32_t token) except -1:
        cdef double started = thread_seconds()
        with nogil:
            llama_sampler_accept(self.grammar, token)
        if thread_seconds() - started > SLOWEST_ADVANCE:
            fix = "Factor out what its alternatives begin with."
            raise DFlashError("grammar", "it is so ambiguous that matching it would not end", fix)
        return 0

    cdef bint allows(self, int32_t token) except -1:
        cdef llama_token_data candidate = llama_token_data(token, 0, 0)
        cdef llama_token_data_array one = llama_token_data_array(&candidate, 1, -1, False)
        if self.grammar:
            with nogil:
                llama_sampler_apply(self.grammar, &one)
        return candidate.logit == 0

    cdef int32_t draw(self, const float *logits) except -1:
        cdef size_t i, kept = 0
        cdef uint64_t stream = scramble(self.seed + len(self.text))
        self.candidates.resize(self.model.vocab_size)
        cdef llama_token_data_array row = llama_token_data_array(
            self.candidates.data(), self.candidates.size(), -1, False
        )
        with nogil:
            for i in range(row.size):
                row.data[i].id, row.data[i].logit, row.data[i].p = i, logits[i], 0
            if self.grammar:
                llama_sampler_apply(self.grammar, &row)
            for i in range(row.size):
                row.data[kept] = row.data[i]
                kept += row.data[i].logit > -INFINITY
            row.size = kept
            if row.size:
                llama_sampler_apply(self.chain, &row)
            if self.temperature:
                row.selected = luckiest(&row, stream)
        if not 0 <= row.selected < <long>row.size:
            raise DFlashError("grammar", "no token of the target continues it", "Allow other text.")
        return row.data[row.selected].id
