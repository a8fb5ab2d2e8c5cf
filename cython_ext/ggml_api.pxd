# The part of ggml's public headers that this package uses.

from libc.stdint cimport int32_t, int64_t, uint8_t

cdef extern from "<stdbool.h>":
    ctypedef bint cbool "bool"

cdef extern from "ggml.h" nogil:
    enum ggml_type:
        GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_I32, GGML_TYPE_I64
    enum ggml_op:
        GGML_OP_GET_ROWS, GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID, GGML_OP_CUSTOM
        GGML_OP_NONE, GGML_OP_FLASH_ATTN_EXT
    enum ggml_status:
        GGML_STATUS_SUCCESS
    enum ggml_log_level:
        GGML_LOG_LEVEL_ERROR
    enum ggml_sort_order:
        GGML_SORT_ORDER_DESC
    enum ggml_prec:
        GGML_PREC_F32
    enum:
        GGML_ROPE_TYPE_NEOX, GGML_N_TASKS_MAX
    struct ggml_context
    struct ggml_cgraph
    struct ggml_threadpool
    struct ggml_backend_buffer
    struct ggml_threadpool_params:
        int n_threads
    struct ggml_init_params:
        size_t mem_size
        void *mem_buffer
        cbool no_alloc
    struct ggml_tensor:
        ggml_type type
        ggml_backend_buffer *buffer
        int64_t ne[4]
        size_t nb[4]
        ggml_op op
        ggml_tensor *src[10]
        void *data
        char name[64]
    ctypedef void (*ggml_log_callback)(ggml_log_level, const char *, void *) noexcept nogil

    ggml_context *ggml_init(ggml_init_params)
    void ggml_free(ggml_context *)
    size_t ggml_tensor_overhead()
    size_t ggml_graph_overhead_custom(size_t, cbool)
    size_t ggml_nbytes(const ggml_tensor *)
    size_t ggml_row_size(ggml_type, int64_t)
    int64_t ggml_nelements(const ggml_tensor *)
    cbool ggml_is_contiguous(const ggml_tensor *)
    ggml_threadpool_params ggml_threadpool_params_default(int)
    ggml_cgraph *ggml_new_graph_custom(ggml_context *, size_t, cbool)
    void ggml_build_forward_expand(ggml_cgraph *, ggml_tensor *)
    void ggml_set_input(ggml_tensor *)
    void ggml_set_output(ggml_tensor *)
    cbool ggml_prec_set_acc(ggml_tensor *, ggml_prec)

ctypedef ggml_context *Ctx
ctypedef ggml_tensor *T

cdef extern from "ggml.h" nogil:
    T ggml_new_tensor(Ctx, ggml_type, int, const int64_t *)
    T ggml_new_tensor_2d(Ctx, ggml_type, int64_t, int64_t)
    T ggml_view_1d(Ctx, T, int64_t, size_t)
    T ggml_view_2d(Ctx, T, int64_t, int64_t, size_t, size_t)
    T ggml_view_3d(Ctx, T, int64_t, int64_t, int64_t, size_t, size_t, size_t)
    T ggml_reshape_1d(Ctx, T, int64_t)
    T ggml_reshape_2d(Ctx, T, int64_t, int64_t)
    T ggml_reshape_3d(Ctx, T, int64_t, int64_t, int64_t)
    T ggml_permute(Ctx, T, int, int, int, int)
    T ggml_cont(Ctx, T)
    T ggml_cast(Ctx, T, ggml_type)
    T ggml_concat(Ctx, T, T, int)
    T ggml_add(Ctx, T, T)
    T ggml_sub(Ctx, T, T)
    T ggml_mul(Ctx, T, T)
    T ggml_acc(Ctx, T, T, size_t, size_t, size_t, size_t)
    T ggml_scale(Ctx, T, float)
    T ggml_tanh(Ctx, T)
    T ggml_sigmoid(Ctx, T)
    T ggml_softplus(Ctx, T)
    T ggml_swiglu_split(Ctx, T, T)
    T ggml_geglu_split(Ctx, T, T)
    T ggml_geglu_erf_split(Ctx, T, T)
    T ggml_rms_norm(Ctx, T, float)
    T ggml_mul_mat(Ctx, T, T)
    T ggml_mul_mat_id(Ctx, T, T, T)
    T ggml_get_rows(Ctx, T, T)
    T ggml_set_rows(Ctx, T, T, T)
    T ggml_argmax(Ctx, T)
    T ggml_clamp(Ctx, T, float, float)
    T ggml_argsort(Ctx, T, ggml_sort_order)
    T ggml_arange(Ctx, float, float, float)
    T ggml_repeat(Ctx, T, T)
    T ggml_scale_bias(Ctx, T, float, float)
    T ggml_step(Ctx, T)
    T ggml_exp(Ctx, T)
    T ggml_log(Ctx, T)
    T ggml_silu(Ctx, T)
    T ggml_norm(Ctx, T, float)
    T ggml_l2_norm(Ctx, T, float)
    T ggml_soft_max(Ctx, T)
    T ggml_top_k(Ctx, T, int)
    T ggml_rope_ext(Ctx, T, T, T, int, int, int, float, float, float, float, float, float)
    T ggml_soft_max_ext(Ctx, T, T, float, float)
    void ggml_soft_max_add_sinks(T, T)
    T ggml_flash_attn_ext(Ctx, T, T, T, T, float, float, float)
    void ggml_flash_attn_ext_add_sinks(T, T)
    ctypedef void (*ggml_custom_op_t)(T, int, int, void *) noexcept nogil
    T ggml_custom_4d(Ctx, ggml_type, int64_t, int64_t, int64_t, int64_t, T *, int, ggml_custom_op_t, int, void *)
    T ggml_ssm_conv(Ctx, T, T)
    T ggml_gated_delta_net(Ctx, T, T, T, T, T, T, int64_t)

cdef extern from "ggml-backend.h" nogil:
    ctypedef struct backend_t "struct ggml_backend"
    ctypedef struct device_t "struct ggml_backend_device"
    ctypedef struct registry_t "struct ggml_backend_reg"
    ctypedef struct scheduler_t "struct ggml_backend_sched"
    ctypedef cbool (*ggml_backend_sched_eval_callback)(T, cbool, void *) noexcept nogil
    enum:
        GGML_BACKEND_DEVICE_TYPE_CPU, GGML_BACKEND_DEVICE_TYPE_IGPU, GGML_BACKEND_DEVICE_TYPE_ACCEL
    struct ggml_backend_dev_props:
        const char *name
        int type
        const char *device_id
    enum ggml_backend_buffer_usage:
        GGML_BACKEND_BUFFER_USAGE_WEIGHTS

    void ggml_backend_load_all_from_path(const char *)
    void ggml_backend_register(registry_t *)
    void ggml_backend_unload(registry_t *)
    const char *ggml_backend_reg_name(registry_t *)
    registry_t *ggml_backend_reg_by_name(const char *)
    void *ggml_backend_reg_get_proc_address(registry_t *, const char *)
    size_t ggml_backend_reg_dev_count(registry_t *)
    device_t *ggml_backend_reg_dev_get(registry_t *, size_t)
    size_t ggml_backend_dev_count()
    device_t *ggml_backend_dev_get(size_t)
    device_t *ggml_backend_dev_by_name(const char *)
    const char *ggml_backend_dev_name(device_t *)
    int ggml_backend_dev_type(device_t *)
    void ggml_backend_dev_get_props(device_t *, ggml_backend_dev_props *)
    registry_t *ggml_backend_dev_backend_reg(device_t *)
    backend_t *ggml_backend_dev_init(device_t *, const char *)
    void ggml_backend_free(backend_t *)

    ggml_backend_buffer *ggml_backend_cpu_buffer_from_ptr(void *, size_t)
    ggml_backend_buffer *ggml_backend_alloc_ctx_tensors(Ctx, backend_t *)
    void ggml_backend_buffer_free(ggml_backend_buffer *)
    void ggml_backend_buffer_clear(ggml_backend_buffer *, uint8_t)
    void ggml_backend_buffer_set_usage(ggml_backend_buffer *, ggml_backend_buffer_usage)
    ggml_backend_buffer_usage ggml_backend_buffer_get_usage(ggml_backend_buffer *)
    ggml_status ggml_backend_tensor_alloc(ggml_backend_buffer *, T, void *)
    void ggml_backend_tensor_copy(T, T)
    void ggml_backend_tensor_set(T, const void *, size_t, size_t)
    void ggml_backend_tensor_get(const ggml_tensor *, void *, size_t, size_t)

    scheduler_t *ggml_backend_sched_new(backend_t **, void *, int, size_t, cbool, cbool)
    void ggml_backend_sched_free(scheduler_t *)
    cbool ggml_backend_sched_alloc_graph(scheduler_t *, ggml_cgraph *)
    ggml_status ggml_backend_sched_graph_compute(scheduler_t *, ggml_cgraph *)
    void ggml_backend_sched_set_eval_callback(scheduler_t *, ggml_backend_sched_eval_callback, void *)
