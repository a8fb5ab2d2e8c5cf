// A whole matrix product on ggml's threads: quantise the activations, then share out the groups.
#include <limits.h>
#include <string.h>

#include "ggml-backend.h"
#include "ops.h"
#include "store.h"

enum { CHUNK_BYTES = 32 << 10 };

// The rows that go through one expert, as a run of slots. A dense product is a single job.
typedef struct {
    int expert, first_slot, rows;
} job;

// How the scratch memory is divided. Its content serves the next product with the same input.
typedef struct {
    int64_t blocks;                        // in a row of activations
    size_t rows, jobs, job_count, panels;  // offsets; the activations come first
    size_t panels_size;                    // for each thread
} plan;

// What the threads of one product share.
typedef struct {
    const struct ggml_tensor *node;
    const packed_matrix *matrix;
    const act_format *format;
    int64_t blocks;
    char *activations;
    int *rows;  // the output row of each slot; NULL where they are the same
    job *jobs;
    int job_count;
    char *panels;  // this thread's; NULL if the weights are not expanded
} product;

// The groups that a thread takes at a time, when a job has `rows` rows.
static int64_t chunk_groups(int rows, int group, size_t group_size) {
    const int64_t bytes = CHUNK_BYTES * (rows > 2 * MAX_TILE ? 4 : 1);
    // Whole cache lines of output, so that two threads do not write to one.
    return GGML_PAD(1 + bytes / group_size, MAX_GROUP / group);
}

static size_t panels_of_group(const weight_format *format, int64_t columns) {
    return columns / format->length * format->panel->size;
}

static plan make_plan(const isa *set, const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0];
    const act_format *format = format_of(set, weights->type)->activations;
    plan p = {.blocks = ceil_div(weights->ne[0], format->length)};
    p.rows = p.blocks * format->size * ggml_nrows(node);
    p.jobs = p.rows + ggml_nrows(node) * sizeof(int);
    p.job_count = p.jobs + weights->ne[2] * sizeof(job);
    p.panels = GGML_PAD(p.job_count + sizeof(int), 64);
    const weight_format *packed = format_of(set, weights->type);
    if (packed->expand && ggml_nrows(node) > MAX_TILE) {
        const size_t group_size = panels_of_group(packed, weights->ne[0]);
        p.panels_size = GGML_PAD(chunk_groups(INT_MAX, set->group, group_size) * group_size, 64);
    }
    return p;
}

size_t dg_matmul_scratch(const workspace *work, const struct ggml_tensor *node) {
    const plan at = make_plan(work->set, node);
    return at.panels + work->threads * at.panels_size;
}

bool dg_matmul_supports(const isa *set, const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0], *x = node->src[1];
    const bool experts = node->op == GGML_OP_MUL_MAT_ID;
    for (int i = experts ? 3 : 2; i < GGML_MAX_SRC; i++)
        if (node->src[i]) return false;
    const weight_format *format = format_of(set, weights->type);
    return format && weights->ne[0] % format->length == 0 && weights->buffer
           && ggml_backend_buffer_is_host(weights->buffer)
           && ggml_backend_buffer_get_usage(weights->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS
           && ggml_is_contiguous(weights) && weights->ne[3] == 1 && (experts || weights->ne[2] == 1)
           && x->type == GGML_TYPE_F32 && x->nb[0] == sizeof(float) && node->type == GGML_TYPE_F32
           && ggml_is_contiguous(node) && !ggml_is_empty(node);
}

// The activations behind an output row. All of a token's experts may share one.
static const float *input_row(const struct ggml_tensor *node, int row) {
    const struct ggml_tensor *x = node->src[1];
    const int plane = row / (int)node->ne[1];
    return (const float *)((const char *)x->data + row % (int)node->ne[1] % (int)x->ne[1] * x->nb[1]
                           + plane % (int)x->ne[2] * x->nb[2] + plane / (int)x->ne[2] * x->nb[3]);
}

static int expert_of(const struct ggml_tensor *ids, int row) {
    return *(const int32_t *)((const char *)ids->data + row / ids->ne[0] * ids->nb[1] + row % ids->ne[0] * ids->nb[0]);
}

// Sort the rows by expert, so that each expert's weights are read once. Returns the job count.
static int list_jobs(const product *p) {
    const struct ggml_tensor *ids = p->node->src[2];
    const int experts = (int)p->node->src[0]->ne[2], rows = (int)ggml_nrows(p->node);
    for (int e = 0; e < experts; e++) p->jobs[e] = (job){e, 0, 0};
    for (int row = 0; row < rows; row++) {
        const int e = expert_of(ids, row);
        GGML_ASSERT(0 <= e && e < experts);
        p->jobs[e].rows++;
    }
    for (int e = 0, end = 0; e < experts; e++) p->jobs[e].first_slot = end += p->jobs[e].rows;
    for (int row = rows; row--;) p->rows[--p->jobs[expert_of(ids, row)].first_slot] = row;
    int count = 0;
    for (int e = 0; e < experts; e++)
        if (p->jobs[e].rows) p->jobs[count++] = p->jobs[e];
    return count;
}

// A job's rows in tiles of nearly equal size: sets the first slot of one, and returns its size.
static int tile_of(job j, int tile, int *slot) {
    const int tiles = (j.rows + MAX_TILE - 1) / MAX_TILE, begin = j.rows * tile / tiles;
    *slot = j.first_slot + begin;
    return j.rows * (tile + 1) / tiles - begin;
}

static void quantize_share(const product *p, int thread, int threads) {
    const int64_t columns = p->matrix->columns, length = p->format->length, total = p->blocks * ggml_nrows(p->node);
    const int64_t begin = total * thread / threads, end = total * (thread + 1) / threads;
    for (const job *j = p->jobs; j < p->jobs + p->job_count; j++) {
        for (int tile = 0, slot; tile * MAX_TILE < j->rows; tile++) {
            const int n = tile_of(*j, tile, &slot);
            // The share is cut by rows, as ggml's other ops are, so its input is in this core's cache.
            for (int r = 0; r < n; r++) {
                const int64_t start = (slot + r) * p->blocks;
                if (start >= end || start + p->blocks <= begin) continue;
                const float *x = input_row(p->node, p->rows ? p->rows[slot + r] : slot + r);
                const int64_t first = begin > start ? begin - start : 0, last = smaller(p->blocks, end - start);
                p->format->quantize(x + first * length, smaller(last * length, columns) - first * length,
                                    p->activations + (slot * p->blocks + first * n + r) * p->format->size,
                                    n * p->format->size);
            }
        }
    }
}

static void run_groups(const product *p, job j, int64_t first, int64_t last) {
    const int64_t width = p->node->ne[0];
    const packed_matrix *matrix = p->matrix;
    const weight_format *format = matrix->format;
    size_t group_size = matrix->group_size;
    const char *weights = matrix->data + (j.expert * ceil_div(matrix->rows, matrix->group) + first) * group_size;
    if (p->panels && j.rows > MAX_TILE) {
        const int64_t blocks = (last - first) * matrix->columns / format->length;
        for (int64_t b = 0; b < blocks; b++)
            format->expand(weights + b * format->size, p->panels + b * format->panel->size);
        weights = p->panels, group_size = panels_of_group(format, matrix->columns), format = format->panel;
    }
    for (int tile = 0, slot; tile * MAX_TILE < j.rows; tile++) {
        const int n = tile_of(j, tile, &slot);
        const char *activations = p->activations + slot * p->blocks * p->format->size;
        for (int64_t g = first; g < last; g++) {
            float sums[MAX_TILE][MAX_GROUP];
            for (int r = 0; r < n; r++) memset(sums[r], 0, sizeof sums[r]);
            format->tile(weights + (g - first) * group_size, matrix->columns, activations, n, sums);
            const int count = (int)smaller(matrix->group, width - g * matrix->group);
            for (int r = 0; r < n; r++) {
                float *out =
                    (float *)p->node->data + (p->rows ? p->rows[slot + r] : slot + r) * width + g * matrix->group;
                // Constant sizes make plain vector moves.
                if (count == 16) memcpy(out, sums[r], 16 * sizeof(float));
                else if (count == 8) memcpy(out, sums[r], 8 * sizeof(float));
                else memcpy(out, sums[r], count * sizeof(float));
            }
        }
    }
}

// A thread streams through its own run of chunks, then helps the others with theirs.
static void run_chunks(const product *p, counter *claimed, int thread, int threads) {
    const head_rows *head = link_of(p->node);
    const int64_t groups = ceil_div(head && head->leading ? head->leading : p->node->ne[0], p->matrix->group);
    const size_t group_size =
        p->panels ? panels_of_group(p->matrix->format, p->matrix->columns) : p->matrix->group_size;
    const int64_t span = chunk_groups(p->jobs->rows, p->matrix->group, group_size), per_job = ceil_div(groups, span);
    const int64_t chunks = per_job * p->job_count;
    for (int i = 0; i < threads; i++) {
        const int owner = (thread + i) % threads;
        const int64_t begin = chunks * owner / threads, end = chunks * (owner + 1) / threads;
        atomic_int *next = &claimed[owner].value;
        for (int64_t chunk; begin + atomic_load(next) < end && (chunk = begin + atomic_fetch_add(next, 1)) < end;) {
            const int64_t first = chunk % per_job * span;
            run_groups(p, p->jobs[chunk / per_job], first, smaller(first + span, groups));
        }
    }
    for (int i = thread; head && i < head->count; i += threads) {
        const int64_t group = head->extra[i] / p->matrix->group;
        if (opens_group(head, i, p->matrix->group)) run_groups(p, *p->jobs, group, group + 1);
    }
}

void dg_matmul(struct ggml_tensor *node, int thread, int threads, void *packed) {
    const packed_matrix *matrix = packed;
    workspace *work = matrix->workspace;
    const struct ggml_tensor *x = node->src[1], *ids = node->src[2];
    const plan at = make_plan(work->set, node);
    char *scratch = work->matmul_scratch;
    job dense = {0, 0, (int)ggml_nrows(node)};
    product p = {node,      matrix,  matrix->format->activations,
                 at.blocks, scratch, NULL,
                 &dense,    1,       at.panels_size ? scratch + at.panels + thread * at.panels_size : NULL};
    const bool fresh = work->quantized != x || work->routed_by != ids || work->quantized_as != p.format;

    if (ids) {
        p.rows = (int *)(scratch + at.rows), p.jobs = (job *)(scratch + at.jobs);
        if (fresh && thread == 0) *(int *)(scratch + at.job_count) = list_jobs(&p);
        if (fresh) barrier(&work->arrived, threads);
        p.job_count = *(int *)(scratch + at.job_count);
    }
    if (fresh) {
        quantize_share(&p, thread, threads);
        barrier(&work->arrived, ids ? 2 * threads : threads);
    }
    run_chunks(&p, work->claimed, thread, threads);

    if (leave(work, threads)) work->quantized = x, work->routed_by = ids, work->quantized_as = p.format;
}
