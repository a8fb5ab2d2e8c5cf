from libc.stdint cimport int32_t
from libcpp.vector cimport vector

from .ggml_api cimport cbool
from .llama_api cimport llama_model, llama_vocab

ctypedef vector[int32_t] Tokens

cdef struct Tokenizer:
    const llama_vocab *vocab
    # Its regular expression groups digits in threes by looking ahead to the last one.
    bint counts_digits

cdef Tokenizer tokenizer_of(const llama_model *model) noexcept
cdef int tokenize(
    const Tokenizer *tokenizer, const char *text, Py_ssize_t size, bint midway, bint special, Tokens &tokens
) except -1 nogil
cdef int32_t tokenize_for_llguidance(
    const Tokenizer *tokenizer, const char *text, int32_t size, int32_t *out, int32_t room, cbool add, cbool special
) noexcept nogil
