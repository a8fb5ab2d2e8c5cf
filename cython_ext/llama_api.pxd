# The part of llama.h that this package uses. `except +raise_native` marks what is known to throw.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from .ggml_api cimport (
    cbool, device_t, ggml_backend_sched_eval_callback, ggml_threadpool, ggml_type,
)

cdef extern from *:
    """
    #ifdef __cplusplus
    #include <new>
    #include <stdexcept>
    // Cython would make a ValueError or an IndexError of some, which stand for our own mistakes.
    static inline void raise_native() {
        try {
            throw;
        } catch (const std::bad_alloc &) {
            PyErr_NoMemory();
        } catch (const std::exception &error) {
            PyObject *module = PyImport_ImportModule("dflash_gguf.formats.errors");
            PyObject *type = module ? PyObject_GetAttrString(module, "NativeError") : NULL;
            if (type) PyErr_Format(type, "%s", error.what());
            Py_XDECREF(type);
            Py_XDECREF(module);
        } catch (...) {
        }
    }
    #endif
    """
    void raise_native()

cdef extern from "llama.h" nogil:
    struct llama_model
    struct llama_vocab
    struct llama_context
    struct llama_batch_ext
    struct llama_sampler
    struct llama_memory_i
    struct llama_adapter_lora
    enum llama_flash_attn_type:
        LLAMA_FLASH_ATTN_TYPE_DISABLED, LLAMA_FLASH_ATTN_TYPE_ENABLED
    enum llama_process_type:
        LLAMA_PROCESS_TYPE_DECODE, LLAMA_PROCESS_TYPE_ENCODE
    enum llama_context_type:
        LLAMA_CONTEXT_TYPE_MTP
    struct llama_embd:
        const float *data
        size_t n_rows, n_embd
    enum:
        LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY, LLAMA_VOCAB_TYPE_NONE
    enum llama_model_kv_override_type:
        LLAMA_KV_OVERRIDE_TYPE_INT
    struct llama_model_kv_override:
        llama_model_kv_override_type tag
        char key[128]
        int64_t val_i64
    struct llama_model_params:
        const llama_model_kv_override *kv_overrides
        device_t **devices
        int32_t n_gpu_layers
        cbool use_extra_bufts, load_mtp
    struct llama_context_params:
        uint32_t n_ctx, n_batch, n_ubatch, n_seq_max, n_rs_seq, n_outputs_max
        int32_t n_threads, n_threads_batch
        llama_context_type ctx_type
        llama_context *ctx_other
        llama_flash_attn_type flash_attn_type
        ggml_backend_sched_eval_callback cb_eval
        void *cb_eval_user_data
        ggml_type type_k, type_v
        cbool no_perf, swa_full, kv_unified
    struct llama_token_data:
        int32_t id
        float logit, p
    struct llama_token_data_array:
        llama_token_data *data
        size_t size
        int64_t selected
        cbool sorted
    struct llama_sampler_chain_params:
        cbool no_perf

    llama_model_params llama_model_default_params()
    llama_model *llama_model_load_from_splits(const char **, size_t, llama_model_params) except +raise_native
    void llama_model_free(llama_model *)
    const llama_vocab *llama_model_get_vocab(const llama_model *)
    int32_t llama_model_meta_val_str(const llama_model *, const char *, char *, size_t)
    int32_t llama_model_n_embd(const llama_model *)
    int32_t llama_model_n_embd_out(const llama_model *)
    int32_t llama_model_n_layer(const llama_model *)
    int32_t llama_model_n_swa(const llama_model *)
    cbool llama_model_is_hybrid(const llama_model *)
    cbool llama_model_is_recurrent(const llama_model *)
    cbool llama_model_is_diffusion(const llama_model *)
    cbool llama_model_has_encoder(const llama_model *)

    llama_adapter_lora *llama_adapter_lora_init(llama_model *, const char *)
    int32_t llama_set_adapters_lora(llama_context *, llama_adapter_lora **, size_t, float *) except +raise_native

    int llama_vocab_type(const llama_vocab *)
    int32_t llama_vocab_n_tokens(const llama_vocab *)
    int32_t llama_vocab_bos(const llama_vocab *)
    int32_t llama_vocab_eos(const llama_vocab *)
    int32_t llama_vocab_fim_pre(const llama_vocab *)
    int32_t llama_vocab_fim_suf(const llama_vocab *)
    int32_t llama_vocab_fim_mid(const llama_vocab *)
    int32_t llama_vocab_fim_rep(const llama_vocab *)
    int32_t llama_vocab_fim_sep(const llama_vocab *)
    cbool llama_vocab_get_add_bos(const llama_vocab *)
    cbool llama_vocab_is_eog(const llama_vocab *, int32_t)
    enum:
        LLAMA_TOKEN_ATTR_USER_DEFINED
    int llama_vocab_get_attr(const llama_vocab *, int32_t)
    const int32_t *llama_vocab_get_suppress_tokens(const llama_vocab *, int32_t *)
    int32_t llama_tokenize(
        const llama_vocab *, const char *, int32_t, int32_t *, int32_t, cbool, cbool
    ) except +raise_native
    int32_t llama_token_to_piece(
        const llama_vocab *, int32_t, char *, int32_t, int32_t, cbool
    ) except +raise_native

    llama_context_params llama_context_default_params()
    llama_context *llama_init_from_model(llama_model *, llama_context_params) except +raise_native
    void llama_free(llama_context *)
    void llama_attach_threadpool(llama_context *, ggml_threadpool *, ggml_threadpool *)
    cbool llama_get_causal_attn(const llama_context *)
    uint32_t llama_n_rs_seq(const llama_context *)
    void llama_set_embeddings_layer_inp(llama_context *, uint32_t, cbool)
    float *llama_get_embeddings_layer_inp(llama_context *, uint32_t)
    void llama_set_embeddings_nextn(llama_context *, cbool, cbool)
    void llama_set_nextn_layer_offset(llama_context *, int32_t)
    float *llama_get_embeddings_nextn(llama_context *)
    float *llama_get_embeddings_nextn_ith(llama_context *, int32_t)
    float *llama_get_logits_ith(llama_context *, int32_t)
    void llama_synchronize(llama_context *)

    llama_batch_ext *llama_batch_ext_init(llama_context *) except +raise_native
    void llama_batch_ext_free(llama_batch_ext *)
    void llama_batch_ext_clear(llama_batch_ext *)
    int32_t llama_batch_ext_add_token(llama_batch_ext *, int32_t, int32_t)
    int32_t llama_batch_ext_add_embd(llama_batch_ext *, int32_t, llama_embd) except +raise_native
    cbool llama_batch_ext_set_embd_token(llama_batch_ext *, int32_t, llama_embd) except +raise_native
    cbool llama_batch_ext_set_embd_state(llama_batch_ext *, int32_t, llama_embd) except +raise_native
    cbool llama_batch_ext_set_pos(llama_batch_ext *, int32_t, const int32_t *)
    cbool llama_batch_ext_set_output_logits(llama_batch_ext *, int32_t, cbool)
    int32_t llama_process(llama_context *, llama_process_type, llama_batch_ext *) except +raise_native

    llama_memory_i *llama_get_memory(const llama_context *)
    void llama_memory_clear(llama_memory_i *, cbool)
    cbool llama_memory_seq_rm(llama_memory_i *, int32_t, int32_t, int32_t)
    int32_t llama_memory_seq_pos_max(llama_memory_i *, int32_t)
    void llama_memory_seq_cp(llama_memory_i *, int32_t, int32_t, int32_t, int32_t)
    size_t llama_state_seq_get_size_ext(llama_context *, int32_t, uint32_t)
    size_t llama_state_seq_get_data_ext(llama_context *, uint8_t *, size_t, int32_t, uint32_t)
    size_t llama_state_seq_set_data_ext(
        llama_context *, const uint8_t *, size_t, int32_t, uint32_t
    )

    llama_sampler_chain_params llama_sampler_chain_default_params()
    llama_sampler *llama_sampler_chain_init(llama_sampler_chain_params)
    void llama_sampler_chain_add(llama_sampler *, llama_sampler *)
    void llama_sampler_free(llama_sampler *)
    void llama_sampler_apply(llama_sampler *, llama_token_data_array *) except +raise_native
    void llama_sampler_accept(llama_sampler *, int32_t) except +raise_native
    llama_sampler *llama_sampler_init_greedy()
    llama_sampler *llama_sampler_init_top_k(int32_t)
    llama_sampler *llama_sampler_init_top_p(float, size_t)
    llama_sampler *llama_sampler_init_min_p(float, size_t)
    llama_sampler *llama_sampler_init_temp(float)
    llama_sampler *llama_sampler_init_penalties(int32_t, int32_t, float, float, float)
    llama_sampler *llama_sampler_init_grammar(
        const llama_vocab *, const char *, const char *
    ) except +raise_native
