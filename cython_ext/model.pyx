"""A target's weights and tokenizer in libllama."""

cimport cython
from libc.stdint cimport int32_t
from libcpp.vector cimport vector

from .llama_api cimport *

import os

from .compute import take_error

cdef extern from * nogil:
    """
    // libllama throws on a byte that has no token, which would abort a caller in Rust.
    static int32_t tokenize_or_nothing(const llama_vocab *vocab, const char *text, int32_t size,
                                       int32_t *tokens, int32_t room, bool add, bool parse) {
        try { return llama_tokenize(vocab, text, size, tokens, room, add, parse); } catch (...) { return 0; }
    }
    """
    int32_t tokenize_or_nothing(const llama_vocab *, const char *, int32_t, int32_t *, int32_t, bint, bint)


@cython.final
@cython.no_gc
cdef class Model:
    def __cinit__(self, Compute compute not None, paths, int gpu_layers, end_tokens=()):
        self.compute = compute
        cdef llama_model_params params = llama_model_default_params()
        params.devices = compute.devices
        params.n_gpu_layers = gpu_layers
        # Weights that ggml has repacked cannot be read back.
        params.use_extra_bufts = compute.repack and compute.kernels is None
        encoded = [os.fsencode(path) for path in paths]
        cdef vector[const char *] names
        for name in encoded:
            names.push_back(name)
        take_error()
        with compute.loading():
            with nogil:
                self.raw = llama_model_load_from_splits(names.data(), names.size(), params)
        if not self.raw:
            raise RuntimeError(take_error())
        self.vocab = llama_model_get_vocab(self.raw)
        if llama_vocab_type(self.vocab) == LLAMA_VOCAB_TYPE_NONE:
            raise RuntimeError("it has no tokenizer")
        if llama_model_has_encoder(self.raw) or llama_model_is_diffusion(self.raw):
            raise RuntimeError("it is not a decoder-only language model")
        self.vocab_size = llama_vocab_n_tokens(self.vocab)
        self.hidden_size = llama_model_n_embd(self.raw)
        self.layer_count = llama_model_n_layer(self.raw)
        self.bos, self.eos = llama_vocab_bos(self.vocab), llama_vocab_eos(self.vocab)
        self.end_tokens = frozenset([
            token for token in range(self.vocab_size)
            if llama_vocab_is_eog(self.vocab, token) or token in end_tokens
        ])
        self.adds_bos = llama_vocab_get_add_bos(self.vocab)
        self.recurrent = llama_model_is_recurrent(self.raw) or llama_model_is_hybrid(self.raw)
        self.sliding = llama_model_n_swa(self.raw) > 0

    def __dealloc__(self):
        llama_model_free(self.raw)

    cdef int check_token(self, long token) except -1:
        if not 0 <= token < self.vocab_size:
            raise IndexError(f"token {token} is outside the vocabulary")
        return 0

    def tokenize(self, bytes text):
        """Special tokens' text becomes those tokens; none is added."""
        cdef const char *chars = text
        cdef int32_t size = len(text), count = -size - 4
        cdef vector[int32_t] tokens
        while count < 0:
            tokens.resize(-count)
            with nogil:
                count = llama_tokenize(self.vocab, chars, size, tokens.data(), tokens.size(), False, True)
        tokens.resize(count)
        return tokens

    def piece(self, long token, bint special=False):
        """A token's bytes. A control token has none, unless `special`."""
        self.check_token(token)
        cdef vector[char] text
        cdef int32_t count = -64
        while count < 0:
            text.resize(-count)
            count = llama_token_to_piece(self.vocab, token, text.data(), text.size(), 0, special)
        return text.data()[:count]

    def ends_text(self, int token):
        return token in self.end_tokens

    def tokenizer_addresses(self):
        """Those of its vocabulary and of a C function like `llama_tokenize`, for llguidance."""
        return <size_t>self.vocab, <size_t>tokenize_or_nothing
