// A whole matrix product on ggml's threads: quantise the activations, then share out the groups.
#include <sched.h>
#include <string.h>

#include "ggml-backend.h"
#include "ops.h"
#include "store.h"

#ifndef CHUNK_BYTES
#define CHUNK_BYTES (32 << 10)
#endif

// The rows that go through one expert. A dense product is a single job.
typedef struct { int64_t first_group; int first_row, rows; } job;

// How the scratch memory is divided. The activations come first, and outlive the op.
typedef struct {
    size_t row_size;
    char *activations;
    const char **inputs;
    float **outputs;
    job *jobs;
    int *job_count;
    size_t size;
} plan;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t blocks_in(int64_t columns, const act_format *format) { return (columns + format->length - 1) / format->length; }

static plan make_plan(const struct ggml_tensor *node, char *scratch) {
    const struct ggml_tensor *weights = node->src[0];
    const act_format *format = dg_weight_format(weights->type)->activations;
    // The spare line keeps rows from lying a power of two apart, where they would evict each other.
    const size_t row_size = GGML_PAD(blocks_in(weights->ne[0], format) * format->size, 128) + 64;
    const size_t inputs = GGML_PAD(row_size * ggml_nrows(node->src[1]), 64);
    const size_t outputs = inputs + ggml_nrows(node) * sizeof(char *);
    const size_t jobs = outputs + ggml_nrows(node) * sizeof(float *);
    const size_t count = jobs + weights->ne[2] * sizeof(job);
    if (!scratch) return (plan){.size = count + sizeof(int)};
    return (plan){row_size, scratch, (const char **)(scratch + inputs), (float **)(scratch + outputs),
                  (job *)(scratch + jobs), (int *)(scratch + count), 0};
}

size_t dg_matmul_scratch(const struct ggml_tensor *node) { return make_plan(node, NULL).size; }

bool dg_matmul_supports(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0], *x = node->src[1];
    const bool experts = node->op == GGML_OP_MUL_MAT_ID;
    for (int i = experts ? 3 : 2; i < GGML_MAX_SRC; i++)
        if (node->src[i]) return false;
    const weight_format *format = dg_weight_format(weights->type);
    return format && weights->ne[0] % format->length == 0
        && weights->buffer && ggml_backend_buffer_is_host(weights->buffer)
        && ggml_backend_buffer_get_usage(weights->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS
        && ggml_is_contiguous(weights) && weights->ne[3] == 1
        && (experts ? weights->ne[1] % GROUP == 0 : weights->ne[2] == 1)
        && x->type == GGML_TYPE_F32 && x->nb[0] == sizeof(float)
        && node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) && !ggml_is_empty(node);
}

static float *row_of(const struct ggml_tensor *t, int64_t row) {
    const int64_t plane = row / t->ne[1];
    return (float *)((char *)t->data + row % t->ne[1] * t->nb[1] + plane % t->ne[2] * t->nb[2] + plane / t->ne[2] * t->nb[3]);
}

static void quantize_share(const struct ggml_tensor *x, const act_format *format, const plan *p, int thread, int threads) {
    const int64_t blocks = blocks_in(x->ne[0], format), total = blocks * ggml_nrows(x);
    const int64_t end = total * (thread + 1) / threads;
    for (int64_t at = total * thread / threads; at < end;) {
        const float *row = row_of(x, at / blocks);
        char *to = p->activations + at / blocks * p->row_size;
        for (int64_t b = at % blocks; b < blocks && at < end; b++, at++) {
            const int64_t column = b * format->length;
            format->quantize(row + column, (int)smaller(format->length, x->ne[0] - column), to + b * format->size);
        }
    }
}

// Sort the (token, choice) pairs by expert, so that each expert's weights are read once.
static void list_expert_jobs(const struct ggml_tensor *node, const plan *p) {
    const struct ggml_tensor *weights = node->src[0], *x = node->src[1], *ids = node->src[2];
    for (int64_t e = 0; e < weights->ne[2]; e++) p->jobs[e] = (job){e * weights->ne[1] / GROUP, 0, 0};
    for (int placing = 0; placing < 2; placing++) {
        for (int64_t token = 0; token < ids->ne[1]; token++) {
            for (int64_t choice = 0; choice < ids->ne[0]; choice++) {
                const int32_t expert = *(const int32_t *)((const char *)ids->data + token * ids->nb[1] + choice * ids->nb[0]);
                float *output = row_of(node, token * ids->ne[0] + choice);
                if (expert < 0 || expert >= weights->ne[2]) {
                    memset(output, 0, node->ne[0] * sizeof(float));
                    continue;
                }
                const int slot = p->jobs[expert].first_row + p->jobs[expert].rows++;
                if (!placing) continue;
                p->inputs[slot] = p->activations + (token * x->ne[1] + choice % x->ne[1]) * p->row_size;
                p->outputs[slot] = output;
            }
        }
        for (int e = 0, row = 0; !placing && e < weights->ne[2]; e++) {
            p->jobs[e].first_row = row;
            row += p->jobs[e].rows;
            p->jobs[e].rows = 0;
        }
    }
    *p->job_count = 0;
    for (int64_t e = 0; e < weights->ne[2]; e++)
        if (p->jobs[e].rows) p->jobs[(*p->job_count)++] = p->jobs[e];
}

static void wait_for_all(counter *arrived, int threads) {
    atomic_fetch_add(&arrived->value, 1);
    for (int spins = 0; atomic_load(&arrived->value) < threads; spins++)
        if (spins > 20000) sched_yield();  // a thread has lost its core
}

static void run_groups(const struct ggml_tensor *node, const packed_matrix *matrix, const plan *p, job j, int64_t first, int64_t last) {
    const bool experts = node->src[2] != NULL;
    const int tiles = (j.rows + MAX_TILE - 1) / MAX_TILE;
    for (int tile = 0; tile < tiles; tile++) {
        const int begin = j.rows * tile / tiles, n = j.rows * (tile + 1) / tiles - begin;
        const char *inputs[MAX_TILE];
        float *outputs[MAX_TILE], sums[MAX_TILE][GROUP];
        for (int r = 0; r < n; r++) {
            const int row = j.first_row + begin + r;
            inputs[r] = experts ? p->inputs[row] : p->activations + row * p->row_size;
            outputs[r] = experts ? p->outputs[row] : (float *)((char *)node->data + row * node->nb[1]);
        }
        for (int64_t g = first; g < last; g++) {
            matrix->format->tile(matrix->data + (j.first_group + g) * matrix->group_size, matrix->columns, inputs, n, sums);
            const int64_t width = node->ne[0] - g * GROUP;
            for (int r = 0; r < n; r++) {
                if (width >= GROUP) memcpy(outputs[r] + g * GROUP, sums[r], sizeof sums[r]);
                else memcpy(outputs[r] + g * GROUP, sums[r], width * sizeof(float));
            }
        }
    }
}

void dg_matmul(struct ggml_tensor *node, int thread, int threads, void *packed) {
    const packed_matrix *matrix = packed;
    workspace *work = matrix->workspace;
    const struct ggml_tensor *x = node->src[1];
    const act_format *format = matrix->format->activations;
    const bool experts = node->src[2] != NULL, fresh = work->quantized != x || work->quantized_as != format;
    const plan p = make_plan(node, work->matmul_scratch);

    if (fresh) quantize_share(x, format, &p, thread, threads);
    if (experts && thread == 0) list_expert_jobs(node, &p);
    if (fresh || experts) wait_for_all(&work->arrived, threads);

    // A thread streams through its own run of chunks, then helps the others with theirs.
    const job dense = {0, 0, (int)ggml_nrows(node)};
    const int64_t groups = (node->ne[0] + GROUP - 1) / GROUP;
    const int64_t span = GGML_PAD(1 + CHUNK_BYTES * (dense.rows > MAX_TILE ? 4 : 1) / matrix->group_size, 2);
    const int64_t per_job = (groups + span - 1) / span, chunks = per_job * (experts ? *p.job_count : 1);
    for (int i = 0; i < threads; i++) {
        const int owner = (thread + i) % threads;
        const int64_t begin = chunks * owner / threads, end = chunks * (owner + 1) / threads;
        atomic_int *claimed = &work->claimed[owner].value;
        for (int64_t chunk; begin + atomic_load(claimed) < end && (chunk = begin + atomic_fetch_add(claimed, 1)) < end;) {
            const int64_t first = chunk % per_job * span;
            run_groups(node, matrix, &p, experts ? p.jobs[chunk / per_job] : dense, first, smaller(first + span, groups));
        }
    }

    // The last thread out leaves the workspace ready for the next op.
    if (atomic_fetch_add(&work->left.value, 1) == threads - 1) {
        for (int i = 0; i < threads; i++) atomic_store_explicit(&work->claimed[i].value, 0, memory_order_relaxed);
        atomic_store_explicit(&work->arrived.value, 0, memory_order_relaxed);
        atomic_store_explicit(&work->left.value, 0, memory_order_relaxed);
        work->quantized = x, work->quantized_as = format;
    }
}
