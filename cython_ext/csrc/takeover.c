// Turns nodes of a graph that someone else built into custom ops that run our kernels.
//
// ggml does not promise that a scheduled node may change its op. This is the only file that
// relies on it; the exact version pin and the self-check at load stand behind it.
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "kernels.h"
#include "ops.h"
#include "store.h"

struct dg_kernels {
    workspace work;
    matrix_store store;
    struct ggml_context *templates;
    struct ggml_tensor *recurrence;  // the last node that computes, if it is one that was just taken over
};

dg_kernels *dg_kernels_new(int set, int threads) {
    dg_kernels *kernels = dg_isa_at(set) ? zeroed_lines(sizeof *kernels) : NULL;
    if (!kernels) return NULL;
    kernels->work.set = dg_isa_at(set);
    kernels->work.threads = threads;
    kernels->work.claimed = zeroed_lines(threads * sizeof(counter));
    kernels->templates = ggml_init((struct ggml_init_params){ggml_tensor_overhead(), NULL, true});
    if (kernels->work.claimed && kernels->templates) return kernels;
    dg_kernels_free(kernels);
    return NULL;
}

void dg_kernels_free(dg_kernels *kernels) {
    if (!kernels) return;
    dg_store_free(&kernels->store);
    ggml_free(kernels->templates);
    free(kernels->work.matmul_scratch);
    free(kernels->work.attention_scratch);
    free(kernels->work.claimed);
    free(kernels);
}

void dg_forget(dg_kernels *kernels, const struct ggml_tensor *weights) {
    dg_store_forget(&kernels->store, weights->data);
}

static bool reserve(char **scratch, size_t *size, size_t wanted) {
    if (wanted <= *size) return true;
    char *larger = aligned_alloc(64, GGML_PAD(wanted, 64));
    if (!larger) return false;
    free(*scratch);
    *scratch = larger, *size = wanted;
    return true;
}

// The layout of a custom op's parameters is private, so they are copied from a real one.
static void become_custom(dg_kernels *kernels, struct ggml_tensor *node, ggml_custom_op_t op, void *data) {
    ggml_reset(kernels->templates);
    const struct ggml_tensor *custom =
        ggml_custom_4d(kernels->templates, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, op, GGML_N_TASKS_MAX, data);
    memcpy(node->op_params + SAVED_PARAMS, node->op_params, sizeof(attention_params));
    memcpy(node->op_params, custom->op_params, SAVED_PARAMS * sizeof(int32_t));
    node->op = custom->op;
}

static bool take_product(dg_kernels *kernels, struct ggml_tensor *node) {
    workspace *work = &kernels->work;
    if (!dg_matmul_supports(work->set, node)) return false;
    packed_matrix *matrix = dg_store_get(&kernels->store, work->set, node->src[0]);
    if (!matrix || !reserve(&work->matmul_scratch, &work->matmul_size, dg_matmul_scratch(work, node))) return false;
    matrix->workspace = work;
    become_custom(kernels, node, dg_matmul, matrix);
    return true;
}

static bool take_attention(dg_kernels *kernels, struct ggml_tensor *node) {
    workspace *work = &kernels->work;
    if (!dg_attention_supports(node)) return false;
    if (!reserve(&work->attention_scratch, &work->attention_size, work->threads * dg_attention_scratch(node)))
        return false;
    become_custom(kernels, node, dg_attention, work);
    return true;
}

static bool take_recurrence(dg_kernels *kernels, struct ggml_tensor *node) {
    if (!dg_recurrence_supports(node)) return false;
    struct ggml_tensor *rows = node->src[5]->view_src;
    if (dg_recurrence_can_read(node, rows)) become_custom(kernels, rows, dg_locate_state, NULL);
    become_custom(kernels, node, dg_recurrence, &kernels->work);
    kernels->recurrence = node;
    return true;
}

static bool take_convolution(dg_kernels *kernels, struct ggml_tensor *node) {
    if (!dg_convolution_supports(node)) return false;
    become_custom(kernels, node, dg_convolution, &kernels->work);
    return true;
}

static bool take_copy(struct ggml_tensor *recurrence, struct ggml_tensor *node) {
    if (!recurrence || !dg_recurrence_can_write(recurrence, node)) return false;
    set_link(recurrence, node);
    node->op = GGML_OP_VIEW;
    return true;
}

void dg_trim(struct ggml_tensor *node, const head_rows *head) { set_link(node, head); }

// A flag of ours, for a node whose compute flag we have cleared.
enum { SKIPPED = 1 << 30, SKIPPED_OR_RUN = SKIPPED | GGML_TENSOR_FLAG_COMPUTE };

static void run_with_sources(struct ggml_tensor *node) {
    if (!node || !(node->flags & SKIPPED)) return;
    node->flags ^= SKIPPED_OR_RUN;
    for (int i = 0; i < GGML_MAX_SRC; i++) run_with_sources(node->src[i]);
}

void dg_only_write_caches(struct ggml_tensor *node, bool on) {
    if (node->flags & SKIPPED) node->flags ^= SKIPPED_OR_RUN;  // a reused graph
    if (!on || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) return;
    node->flags ^= SKIPPED_OR_RUN;
    if (node->view_src && ggml_backend_buffer_get_usage(node->view_src->buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE)
        run_with_sources(node);
}

bool dg_take_over(dg_kernels *kernels, struct ggml_tensor *node) {
    kernels->work.quantized = NULL;  // a reused graph has the same tensors with new values
    struct ggml_tensor *recurrence = kernels->recurrence;
    if (node->op != GGML_OP_VIEW) kernels->recurrence = NULL;
    switch (node->op) {
    case GGML_OP_MUL_MAT:
    case GGML_OP_MUL_MAT_ID: return take_product(kernels, node);
    case GGML_OP_FLASH_ATTN_EXT: return take_attention(kernels, node);
    case GGML_OP_GATED_DELTA_NET: return take_recurrence(kernels, node);
    case GGML_OP_SSM_CONV: return take_convolution(kernels, node);
    case GGML_OP_CPY: return take_copy(recurrence, node);
    default: return false;
    }
}
