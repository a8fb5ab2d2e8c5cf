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
enum { MAX_PIECES = MAX_QUERIES * MAX_HEAD * sizeof(float) / FETCH_BYTES };  // of a cell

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
    float *out[MAX_QUERIES], sink[MAX_QUERIES];
} bundle;

// One thread's scratch memory.
typedef struct {
    float staged[CELL_BLOCK * MAX_HEAD];
    // The queries and later the outputs, side by side, since in the graph they too evict each other.
    float vectors[MAX_QUERIES * MAX_HEAD];
    const char *ahead[CELL_BLOCK * MAX_PIECES];
    // A row for each query, from the bundle's first column.
    float scores[];
} scratch;

// An odd number of cache lines, with room for a whole vector at the end.
static size_t score_stride(int64_t columns) { return GGML_PAD(columns, 32) + 16; }

static bool readable(const struct ggml_tensor *cache) {
    return (cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_F32 || cache->type == GGML_TYPE_Q8_0)
           && cache->ne[0] % 8 == 0 && cache->ne[0] <= MAX_HEAD && cache->ne[3] == 1
           && cache->nb[0] == ggml_type_size(cache->type);
}

bool dg_attention_supports(const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    attention_params params;
    memcpy(&params, node->op_params, sizeof params);
    return params.max_bias == 0 && q->type == GGML_TYPE_F32 && q->nb[0] == sizeof(float) && readable(k) && readable(v)
           && k->ne[2] == v->ne[2] && !node->src[6] && mask && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1
           && mask->ne[0] % 8 == 0 && ggml_is_contiguous(node) && !ggml_is_empty(node);
}

size_t dg_attention_scratch(const struct ggml_tensor *node) {
    return sizeof(scratch) + MAX_QUERIES * score_stride(node->src[3]->ne[0]) * sizeof(float);
}

// A block's rows of the cache, at the bundle's first head. NULL for a column without a cell.
static void find_rows(const struct ggml_tensor *cache, const bundle *b, int64_t column, const char **rows) {
    const char *first = (const char *)cache->data + b->first_head * cache->nb[2];
    for (int c = 0; c < CELL_BLOCK; c++, column++) {
        const int64_t cell = column >= b->last ? -1 : b->cells ? b->cells[column] : column;
        rows[c] = cell < 0 ? NULL : first + cell * cache->nb[1];
    }
}

// Where the pieces of the bundle's heads lie in a cell. Returns their count.
static int list_offsets(const struct ggml_tensor *cache, const bundle *b, size_t *offsets) {
    const size_t head_bytes = ggml_row_size(cache->type, cache->ne[0]);
    const int adjacent = cache->nb[2] == head_bytes ? b->heads : 1;
    int count = 0;
    for (int head = 0; head < b->heads; head += adjacent)
        for (size_t at = 0; at < adjacent * head_bytes; at += FETCH_BYTES) offsets[count++] = head * cache->nb[2] + at;
    return count;
}

// One sweep over the keys, for the scores, or over the values, for the outputs.
static void sweep(const float_kernels *floats, const struct ggml_tensor *cache, bool keys, const bundle *b,
                  scratch *own) {
    const size_t stride = score_stride(b->last - b->first);
    static const float zeros[MAX_HEAD];
    size_t offsets[MAX_PIECES];
    const int per_cell = list_offsets(cache, b, offsets), pieces = CELL_BLOCK * per_cell,
              share = (pieces + b->heads - 1) / b->heads;
    const char *rows[CELL_BLOCK], *next_rows[CELL_BLOCK];
    find_rows(cache, b, b->first, next_rows);
    for (int64_t column = b->first; column < b->last; column += CELL_BLOCK) {
        memcpy(rows, next_rows, sizeof rows);
        find_rows(cache, b, column + CELL_BLOCK, next_rows);
        // In the order of memory. Each head's turn fetches its share.
        for (int i = 0; i < per_cell; i++)
            for (int c = 0; c < CELL_BLOCK; c++)
                own->ahead[c * per_cell + i] = next_rows[c] ? next_rows[c] + offsets[i] : (const char *)zeros;
        cell_block block = {
            .queries = b->count, .cells = (int)smaller(CELL_BLOCK, b->last - column), .size = (int)cache->ne[0]};
        for (int head = 0; head < b->heads; head++) {
            block.type = cache->type;
            for (int c = 0; c < CELL_BLOCK; c++)
                block.rows[c] = rows[c] ? rows[c] + head * cache->nb[2] : (const char *)zeros;
            block.ahead = own->ahead + smaller(head * share, pieces);
            block.ahead_count = (int)smaller(share, own->ahead + pieces - block.ahead);
            if (b->count > MAX_DIRECT) {
                floats->stage(&block, own->staged);
                block.type = GGML_TYPE_F32;
                for (int c = 0; c < CELL_BLOCK; c++) block.rows[c] = (const char *)(own->staged + c * block.size);
            }
            float *vectors = own->vectors + head * b->count * block.size,
                  *scores = own->scores + head * b->count * stride + (column - b->first);
            if (keys) floats->score(&block, vectors, scores, stride);
            else floats->accumulate_values(&block, vectors, scores, stride);
        }
    }
}

static void attend(const float_kernels *floats, const struct ggml_tensor *node, const bundle *b, scratch *own) {
    const int64_t key_size = node->src[1]->ne[0], size = node->src[2]->ne[0],
                  seen = b->last > b->first ? b->last - b->first : 0;
    const int queries = b->count * b->heads;
    attention_params params;
    memcpy(&params, node->op_params + SAVED_PARAMS, sizeof params);
    for (int i = 0; i < queries; i++) memcpy(own->vectors + i * key_size, b->q[i], key_size * sizeof(float));
    sweep(floats, node->src[1], true, b, own);
    float totals[MAX_QUERIES];
    for (int i = 0; i < queries; i++)
        totals[i] =
            floats->exponentiate(own->scores + i * score_stride(seen), b->mask[i] + b->first, seen, params, b->sink[i]);
    memset(own->vectors, 0, queries * size * sizeof(float));
    sweep(floats, node->src[2], false, b, own);
    for (int i = 0; i < queries; i++) {
        const float factor = totals[i] == 0 ? 0 : 1 / totals[i];
        for (int d = 0; d < size; d++) b->out[i][d] = own->vectors[i * size + d] * factor;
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
static void gather(bundle *b, const struct ggml_tensor *node, int64_t first_query) {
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
    scratch *own = (scratch *)(work->attention_scratch + thread * dg_attention_scratch(node));

    for (int64_t start = 0, stop = 0; start < tokens; start = stop) {
        const int32_t *cells = view_of(node, start).cells;
        while (stop < tokens && view_of(node, stop).cells == cells) stop++;
        // Each thread gets an equal part of every sequence: of its heads and then of their queries.
        const int64_t per_head = (stop - start) * sharing, total = per_head * kv_heads,
                      end = total * (thread + 1) / threads;
        for (int64_t at = total * thread / threads; at < end;) {
            bundle b = {0};
            const int64_t query = at % per_head, left = smaller(per_head - query, end - at);
            b.first_head = at / per_head;
            b.count = (int)ceil_div(left, ceil_div(left, MAX_QUERIES));
            b.heads = b.count < per_head ? 1 : (int)smaller(MAX_QUERIES / b.count, (end - at) / per_head);
            gather(&b, node, start * sharing + query);
            attend(floats, node, &b, own);
            at += b.count * b.heads;
        }
    }
}
