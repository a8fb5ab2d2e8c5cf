"""A model's weights and tokenizer in libllama."""

cimport cython
from libc.stdint cimport int32_t
from libc.stdio cimport snprintf
from libcpp.vector cimport vector

from .llama_api cimport *
from .tokenizer cimport Tokens, tokenize, tokenize_for_llguidance, tokenizer_of

import os

from ..formats.errors import NativeError
from .compute import take_error


@cython.final
@cython.no_gc
cdef class Model:
    def __cinit__(
        self, Compute compute not None, paths, int gpu_layers, end_tokens=(), overrides=None, bint with_head=False
    ):
        self.compute = compute
        cdef llama_model_params params = llama_model_default_params()
        params.devices = compute.devices
        params.n_gpu_layers, params.load_mtp = gpu_layers, with_head
        # Weights that ggml has repacked cannot be read back.
        params.use_extra_bufts = compute.repack and compute.kernels is None
        # Whole numbers to use in place of the file's, by key. An empty key ends the list.
        cdef vector[llama_model_kv_override] replaced
        replaced.resize(len(overrides or ()) + 1)
        for i, (key, value) in enumerate((overrides or {}).items()):
            key = key.encode()
            snprintf(replaced[i].key, sizeof(replaced[i].key), "%s", <const char *>key)
            replaced[i].tag, replaced[i].val_i64 = LLAMA_KV_OVERRIDE_TYPE_INT, value
        params.kv_overrides = replaced.data()
        encoded = [os.fsencode(path) for path in paths]
        cdef vector[const char *] names
        for name in encoded:
            names.push_back(name)
        take_error()
        with compute.loading():
            with nogil:
                self.raw = llama_model_load_from_splits(names.data(), names.size(), params)
        if not self.raw:
            raise NativeError(take_error())
        self.vocab = llama_model_get_vocab(self.raw)
        self.tokenizer = tokenizer_of(self.raw)
        if llama_vocab_type(self.vocab) == LLAMA_VOCAB_TYPE_NONE:
            raise NativeError("it has no tokenizer")
        if (llama_model_has_encoder(self.raw) and not with_head) or llama_model_is_diffusion(self.raw):
            raise NativeError("it is not a decoder-only language model")
        self.vocab_size = llama_vocab_n_tokens(self.vocab)
        self.hidden_size = llama_model_n_embd(self.raw)
        self.state_size = llama_model_n_embd_out(self.raw)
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

    def adapt(self, path):
        """Load a LoRA adapter, which later contexts apply."""
        take_error()
        self.adapter = llama_adapter_lora_init(self.raw, os.fsencode(path))
        if not self.adapter:
            raise NativeError(take_error())

    def infill_tokens(self):
        """Those before a prefix, a suffix, a middle, a repository's name and a file's name. -1 if it lacks one."""
        cdef const llama_vocab *vocab = self.vocab
        return (
            llama_vocab_fim_pre(vocab), llama_vocab_fim_suf(vocab), llama_vocab_fim_mid(vocab),
            llama_vocab_fim_rep(vocab), llama_vocab_fim_sep(vocab),
        )

    cdef int check_token(self, long token) except -1:
        if not 0 <= token < self.vocab_size:
            raise IndexError(f"token {token} is outside the vocabulary")
        return 0

    def tokenize(self, bytes text not None, bint midway=False, bint special=True):
        """`midway`, it starts no text. With `special`, control tokens' names become those tokens."""
        cdef const char *chars = text
        cdef Py_ssize_t size = len(text)
        cdef Tokens tokens
        with nogil:
            tokenize(&self.tokenizer, chars, size, midway, special, tokens)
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

    def is_added(self, long token):
        """Whether it has text, and is found in a prompt by that text before all other tokens."""
        self.check_token(token)
        return bool(llama_vocab_get_attr(self.vocab, token) & LLAMA_TOKEN_ATTR_USER_DEFINED)

    def ends_text(self, int token):
        return token in self.end_tokens

    def tokenizer_addresses(self):
        """Those of its tokenizer and of a C function like `llama_tokenize` that takes it, for llguidance."""
        return <size_t>&self.tokenizer, <size_t>tokenize_for_llguidance
