// Attention on ggml's threads. All queries of one KV head share each read of its keys and values.
//
// A query's result is the same bits whatever else is in the pass and wherever masked cells lie
// among its own: every sum runs in column order or in integers, and a masked cell adds exactly 0.
// `cells.c` puts the columns in the order of the text.
#include <math.h>

#include "ops.h"

// Past MAX_DIRECT queries a block of cells is first copied out as floats. In the cache they lie a
// power of two apart, and would evict each other between the queries' turns.
enum { MAX_QUERIES = 48, MAX_DIRECT = 8, MAX_HEAD = 512 };

// One thread's task: `count` queries of one sequence for each of `heads` adjacent KV heads. Few
// queries get many heads, so that the cache is read in long runs.
typedef struct {
    int count, heads;
    int64_t first_head;
    // The columns that any of them sees.
    int64_t first, last;
    const int32_t *cells;
    // Head by head.
    const float *q[MAX_QUERIES];
    const uint16_t *mask[MAX_QUERIES];
    float *scores[MAX_QUERIES], *out[MAX_QUERIES], sink[MAX_QUERIES];
} bundle;

static bool readable(const struct ggml_tensor *cache) {
    return (cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_F32 || cache->type == GGML_TYPE_Q8_0)
        && cache->ne[0] % 8 == 0 && cache->ne[0] <= MAX_HEAD && cache->ne[3] == 1
        && cache->nb[0] == ggml_type_size(cache->type);
}

bool dg_attention_supports(const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    attention_params params;
    memcpy(&params, node->op_params, sizeof params);
    return params.max_bias == 0 && q->type == GGML_TYPE_F32 && q->nb[0] == sizeof(float)
        && readable(k) && readable(v) && k->ne[2] == v->ne[2] && !node->src[6]
        && mask && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 && mask->ne[0] % 8 == 0
        && ggml_is_contiguous(node) && !ggml_is_empty(node);
}

size_t dg_attention_scratch(const struct ggml_tensor *node) {
    return (CELL_BLOCK * MAX_HEAD + MAX_QUERIES * (node->src[3]->ne[0] + 16)) * sizeof(float);
}

// The cache's row for a column and the bundle's first head, or NULL if the column has no cell.
static const char *cache_row(const struct ggml_tensor *cache, const bundle *b, int64_t column) {
    const int64_t cell = column >= b->last ? -1 : b->cells ? b->cells[column] : column;
    return cell < 0 ? NULL : (const char *)cache->data + cell * cache->nb[1] + b->first_head * cache->nb[2];
}

// One sweep over the keys, for the scores, or over the values, for the outputs.
static void sweep(const float_kernels *floats, const struct ggml_tensor *cache, bool keys, const bundle *b, float *staged) {
    static const float zeros[MAX_HEAD];
    const size_t head_bytes = ggml_row_size(cache->type, cache->ne[0]);
    for (int64_t column = b->first; column < b->last; column += CELL_BLOCK) {
        const char *rows[2 * CELL_BLOCK];
        for (int c = 0; c < 2 * CELL_BLOCK; c++) rows[c] = cache_row(cache, b, column + c);
        cell_block block = {b->count, (int)smaller(CELL_BLOCK, b->last - column), (int)cache->ne[0], cache->type, {0}};
        for (int head = 0, next_row = CELL_BLOCK, next_head = 0; head < b->heads; head++) {
            // Each head's turn fetches its share of the next block, in the order of memory.
            for (int part = 0; part < CELL_BLOCK; part++) {
                const char *row = rows[next_row];
                for (size_t i = 0; row && i < head_bytes; i += 64) __builtin_prefetch(row + next_head * cache->nb[2] + i, 0, 2);
                if (++next_head == b->heads) next_head = 0, next_row++;
            }
            block.type = cache->type;
            for (int c = 0; c < CELL_BLOCK; c++) block.rows[c] = rows[c] ? rows[c] + head * cache->nb[2] : (const char *)zeros;
            if (b->count > MAX_DIRECT) {
                floats->stage(&block, staged);
                block.type = GGML_TYPE_F32;
                for (int c = 0; c < CELL_BLOCK; c++) block.rows[c] = (const char *)(staged + c * block.size);
            }
            const int i = head * b->count;
            if (keys) floats->score(&block, b->q + i, b->scores + i, column);
            else floats->accumulate_values(&block, b->out + i, b->scores + i, column);
        }
    }
}

static void attend(const float_kernels *floats, const struct ggml_tensor *node, const bundle *b, float *staged) {
    const int64_t size = node->src[2]->ne[0], seen = b->last > b->first ? b->last - b->first : 0;
    attention_params params;
    memcpy(&params, node->op_params + SAVED_PARAMS, sizeof params);
    sweep(floats, node->src[1], true, b, staged);
    float totals[MAX_QUERIES];
    for (int i = 0; i < b->count * b->heads; i++) {
        totals[i] = floats->exponentiate(b->scores[i] + b->first, b->mask[i] + b->first, seen, params, b->sink[i]);
        memset(b->out[i], 0, size * sizeof(float));
    }
    sweep(floats, node->src[2], false, b, staged);
    for (int i = 0; i < b->count * b->heads; i++) {
        const float factor = totals[i] == 0 ? 0 : 1 / totals[i];
        for (int d = 0; d < size; d++) b->out[i][d] *= factor;
    }
}

static bool hides_eight(const uint16_t *mask) {
    uint64_t halves[2];
    memcpy(halves, mask, sizeof halves);
    return halves[0] == halves[1] && halves[0] == HALF_MINUS_INF * 0x0001000100010001u;
}

static void widen_to_visible(bundle *b, row_view view) {
    int64_t first = 0, last = view.columns;
    while (first < b->first && hides_eight(view.mask + first)) first += 8;
    while (last > b->last && hides_eight(view.mask + last - 8)) last -= 8;
    b->first = first, b->last = last;
}

// Tokens count through all slices.
static row_view view_of(const struct ggml_tensor *node, int64_t token) {
    const struct ggml_tensor *mask = node->src[3], *cells = node->src[5];
    const row_view *views = link_of(node);
    if (views) return views[token];
    const int64_t slice = token / node->src[0]->ne[1], row = token % node->src[0]->ne[1];
    return (row_view){
        cells ? (const int32_t *)((const char *)cells->data + slice * cells->nb[1]) : NULL,
        (const uint16_t *)((const char *)mask->data + row * mask->nb[1] + slice % mask->ne[3] * mask->nb[3]),
        mask->ne[0],
    };
}

// Point the bundle at its queries. A KV head's queries count token by token, from `first_query`.
static void gather(bundle *b, const struct ggml_tensor *node, int64_t first_query, float *scores) {
    const struct ggml_tensor *q = node->src[0], *sinks = node->src[4];
    const int64_t sharing = q->ne[2] / node->src[1]->ne[2];
    for (int i = 0; i < b->count; i++) {
        const int64_t token = (first_query + i) / sharing, slice = token / q->ne[1], row = token % q->ne[1];
        const row_view view = view_of(node, token);
        if (i == 0) b->cells = view.cells, b->first = view.columns, b->last = 0;
        if (i == 0 || view.mask != b->mask[i - 1]) widen_to_visible(b, view);
        for (int at = i, h = 0; h < b->heads; h++, at += b->count) {
            const int64_t head = (b->first_head + h) * sharing + (first_query + i) % sharing;
            b->q[at] = (const float *)((const char *)q->data + row * q->nb[1] + head * q->nb[2] + slice * q->nb[3]);
            b->out[at] = (float *)((char *)node->data + head * node->nb[1] + row * node->nb[2] + slice * node->nb[3]);
            b->mask[at] = view.mask;
            b->scores[at] = scores + at * (view.columns + 16);
            b->sink[at] = sinks ? ((const float *)sinks->data)[head] : -INFINITY;
        }
    }
}

void dg_attention(struct ggml_tensor *node, int thread, int threads, void *shared) {
    const struct ggml_tensor *q = node->src[0];
    const workspace *work = shared;
    const int64_t kv_heads = node->src[1]->ne[2], sharing = q->ne[2] / kv_heads, tokens = q->ne[3] * q->ne[1];
    const float_kernels *floats = work->set->floats;
    if ((q->ne[0] | node->ne[0]) % floats->lanes) floats = floats->narrower;
    float *staged = (float *)(work->attention_scratch + thread * dg_attention_scratch(node));

    for (int64_t start = 0, stop = 0; start < tokens; start = stop) {
        const int32_t *cells = view_of(node, start).cells;
        while (stop < tokens && view_of(node, stop).cells == cells) stop++;
        // Each thread gets an equal part of every sequence: of its heads and then of their queries.
        const int64_t per_head = (stop - start) * sharing, total = per_head * kv_heads, end = total * (thread + 1) / threads;
        for (int64_t at = total * thread / threads; at < end;) {
            bundle b;
            const int64_t query = at % per_head, left = smaller(per_head - query, end - at);
            b.first_head = at / per_head;
            b.count = (int)ceil_div(left, ceil_div(left, MAX_QUERIES));
            b.heads = b.count < per_head ? 1 : (int)smaller(MAX_QUERIES / b.count, (end - at) / per_head);
            gather(&b, node, start * sharing + query, staged + CELL_BLOCK * MAX_HEAD);
            attend(floats, node, &b, staged);
            at += b.count * b.heads;
        }
    }
}
