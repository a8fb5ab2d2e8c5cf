// The gated delta rule of hybrid models, on ggml's threads.
//
// libllama copies a state out of its cache, computes a snapshot for each row, and copies them all
// back. This reads and writes the cache itself. A row of a state depends on no other, so a few rows
// go through all tokens while they are in L1.
#include <math.h>

#include "ops.h"

bool dg_recurrence_supports(const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *decay = node->src[3];
    return v->ne[0] % STATE_ROWS == 0 && q->ne[0] == v->ne[0] && k->ne[0] == v->ne[0] && decay->ne[0] == 1
           && !node->src[6] && q->ne[3] == v->ne[3] && k->ne[3] == v->ne[3] && !ggml_is_empty(v);
}

static int64_t snapshot_count(const struct ggml_tensor *node) {
    return smaller(node->op_params[SAVED_PARAMS], node->src[2]->ne[2]);
}

// The node's own data holds the outputs, and then the snapshots, the newest first.
static size_t snapshots_offset(const struct ggml_tensor *node) { return ggml_nelements(node->src[2]) * sizeof(float); }

bool dg_recurrence_can_read(const struct ggml_tensor *node, const struct ggml_tensor *rows) {
    // With several sequences, one may be written where another is yet to be read.
    return rows && rows->op == GGML_OP_GET_ROWS && rows->src[0]->type == GGML_TYPE_F32 && ggml_nrows(rows) == 1
           && ggml_nelements(rows) == ggml_nelements(node->src[5]) && node->src[5]->ne[3] == 1;
}

void dg_locate_state(struct ggml_tensor *rows, int thread, int threads, void *unused) {
    if (thread == 0)
        set_link(rows, (const char *)rows->src[0]->data + *(const int32_t *)rows->src[1]->data * rows->src[0]->nb[1]);
}

bool dg_recurrence_can_write(const struct ggml_tensor *node, const struct ggml_tensor *copy) {
    const struct ggml_tensor *from = copy->src[0];
    if (from->view_src != node) return false;
    const struct ggml_tensor *state = node->src[5];
    return from->view_offs == snapshots_offset(node) && ggml_is_contiguous(from) && copy->type == GGML_TYPE_F32
           && copy->nb[0] == sizeof(float) && copy->ne[0] * copy->ne[1] == ggml_nelements(state)
           && copy->ne[1] == state->ne[3] && copy->ne[2] == snapshot_count(node) && copy->ne[3] == 1;
}

static const float *head_of(const struct ggml_tensor *x, int64_t head, int64_t token, int64_t sequence) {
    return (const float *)((const char *)x->data + head % x->ne[1] * x->nb[1] + token * x->nb[2] + sequence * x->nb[3]);
}

static const float *first_state(const struct ggml_tensor *node, int64_t sequence) {
    const struct ggml_tensor *state = node->src[5], *rows = state->view_src;
    const float *in_cache = rows && rows->op == GGML_OP_CUSTOM ? link_of(rows) : NULL;
    return in_cache ? in_cache : head_of(state, 0, 0, sequence);
}

static float *snapshot(const struct ggml_tensor *node, int64_t sequence, int64_t age) {
    const struct ggml_tensor *state = node->src[5], *cache = link_of(node);
    if (cache) return (float *)((char *)cache->data + sequence * cache->nb[1] + age * cache->nb[2]);
    return (float *)((char *)node->data + snapshots_offset(node) + age * ggml_nbytes(state) + sequence * state->nb[3]);
}

void dg_recurrence(struct ggml_tensor *node, int thread, int threads, void *shared) {
    const float_kernels *floats = ((const workspace *)shared)->set->floats;
    const struct ggml_tensor *v = node->src[2];
    const int64_t size = v->ne[0], heads = v->ne[1], tokens = v->ne[2], oldest = snapshot_count(node) - 1;
    const int64_t parts = v->ne[3] * heads * size / STATE_ROWS;
    for (int64_t part = parts * thread / threads; part < parts * (thread + 1) / threads; part++) {
        const int64_t row = part * STATE_ROWS % size, head = part * STATE_ROWS / size % heads,
                      sequence = part * STATE_ROWS / size / heads;
        const int64_t offset = (head * size + row) * size;
        const float *state = first_state(node, sequence) + offset;
        for (int64_t token = 0; token < tokens; token++) {
            const delta_step step = {
                .size = (int)size,
                .q = head_of(node->src[0], head, token, sequence),
                .k = head_of(node->src[1], head, token, sequence),
                .v = head_of(v, head, token, sequence) + row,
                .decay = expf(*head_of(node->src[3], head, token, sequence)),
                .beta = *head_of(node->src[4], head, token, sequence),
            };
            // Tokens too old for a snapshot of their own work in the oldest.
            float *next = snapshot(node, sequence, smaller(tokens - 1 - token, oldest)) + offset;
            floats->delta_rule(&step, state, next,
                               (float *)node->data + ((sequence * tokens + token) * heads + head) * size + row);
            state = next;
        }
    }
}
