from .compute cimport Compute
from .llama_api cimport llama_adapter_lora, llama_model, llama_vocab
from .tokenizer cimport Tokenizer

cdef class Model:
    cdef llama_model *raw
    cdef const llama_vocab *vocab
    cdef Tokenizer tokenizer
    # The model frees it.
    cdef llama_adapter_lora *adapter
    cdef readonly Compute compute
    cdef readonly int vocab_size, hidden_size, layer_count, bos, eos
    # The width of the hidden state that a head reads, and passes on to its next step.
    cdef readonly int state_size
    cdef readonly bint adds_bos, recurrent, sliding
    cdef readonly frozenset end_tokens
    cdef int check_token(self, long token) except -1
