// Attention on ggml's threads. All queries of one KV head share each read of its keys and values.
//
// A query's result is the same bits whatever else is in the pass and wherever masked cells lie
// among its own: every sum runs in column order or in integers, and a masked cell adds exactly 0.
// `cells.c` puts the columns in the order of the text.
#include <math.h>

#include "ops.h"

// Past MAX_DIRECT queries a block of cells is first copied out as floats. In the cache they lie a
// power of two apart, and would evict each other between the queries' turns.
enum { MAX_DIRECT = 8, MAX_HEAD = 512 };
// Such a copy should stay in L1, unless that leaves it fewer than LEAST_CELLS.
enum { STAGED_BYTES = 16 << 10, LEAST_CELLS = 16 };
// In a long text a bundle has fewer queries, down to LEAST_QUERIES, so that its scores stay this many.
enum { USUAL_SCORES = 9 << 17, LEAST_QUERIES = 48 };
enum { MAX_HEADS = 16, MAX_PIECES = MAX_HEADS * MAX_HEAD * sizeof(float) / FETCH_BYTES };  // of a cell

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
    float staged[LEAST_CELLS * MAX_HEAD];
    // The queries and later the outputs, side by side, since in the graph they too evict each other.
    float vectors[MAX_QUERIES * MAX_HEAD];
    softmax state[MAX_QUERIES];
    const char *ahead[MAX_CELLS * MAX_PIECES + MAX_QUERIES * MAX_CELLS * sizeof(float) / FETCH_BYTES];
    // Block after block, so that each sweep streams through them once.
    float scores[];
} scratch;

static int64_t most_queries(const struct ggml_tensor *node) {
    const int64_t fitting = USUAL_SCORES / node->src[3]->ne[0];
    return smaller(fitting > LEAST_QUERIES ? fitting : LEAST_QUERIES, MAX_QUERIES);
}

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
           && k->type == v->type && k->ne[2] == v->ne[2] && !node->src[6] && mask && mask->type == GGML_TYPE_F16
           && mask->ne[2] == 1 && mask->ne[0] % 8 == 0 && ggml_is_contiguous(node) && !ggml_is_empty(node);
}

size_t dg_attention_scratch(const struct ggml_tensor *node) {
    return sizeof(scratch) + most_queries(node) * GGML_PAD(node->src[3]->ne[0], 16) * sizeof(float);
}

// `span` rows of the cache, at the bundle's first head. A column without a cell is masked, so it
// gets the row before it, which starts as `row`.
static void find_rows(const struct ggml_tensor *cache, const bundle *b, int64_t column, int span, const char *row,
                      const char **restrict rows) {
    const char *first = (const char *)cache->data + b->first_head * cache->nb[2];
    for (int c = 0; c < span; c++, column++) {
        const int64_t cell = column >= b->last ? -1 : b->cells ? b->cells[column] : column;
        rows[c] = row = cell < 0 ? row : first + cell * cache->nb[1];
    }
}

// The first column that has a cell gives one to those before it.
static const char *first_row(const struct ggml_tensor *cache, const bundle *b) {
    const char *row = NULL;
    for (int64_t column = b->first; !row && column < b->last; column++) find_rows(cache, b, column, 1, NULL, &row);
    return row ? row : cache->data;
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

static bool packs_values(const isa *set, enum ggml_type type) {
    return type == GGML_TYPE_Q8_0 && set->bytes->pack_values;
}

// The cells in a block, for both sweeps.
static int span_of(const isa *set, const struct ggml_tensor *node, const bundle *b) {
    const struct ggml_tensor *k = node->src[1], *v = node->src[2];
    const int64_t key_bytes = k->ne[0] * (k->type == GGML_TYPE_Q8_0 ? 2 : 4),
                  value_bytes = v->ne[0] * (packs_values(set, v->type) ? 2 : 4),
                  fitting = STAGED_BYTES / (key_bytes > value_bytes ? key_bytes : value_bytes) / 16 * 16;
    // Few queries wait for memory, which short blocks keep busier.
    const int most = b->count > MAX_DIRECT ? MAX_CELLS : ggml_row_size(k->type, k->ne[0]) < 128 ? 32 : LEAST_CELLS;
    return (int)smaller(fitting > LEAST_CELLS ? fitting : LEAST_CELLS, most);
}

static const float_kernels *floats_for(const isa *set, const struct ggml_tensor *node) {
    return (node->src[0]->ne[0] | node->ne[0]) % set->floats->lanes ? set->floats->narrower : set->floats;
}

static void stage_for_many(const float_kernels *floats, cell_block *block, float *staged) {
    if (block->queries <= MAX_DIRECT) return;
    floats->stage(block, staged);
    block->type = GGML_TYPE_F32;
    for (int c = 0; c < block->cells; c++) block->rows[c] = (const char *)(staged + c * block->size);
}

static void score(const isa *set, const float_kernels *floats, cell_block *block, float *staged, const float *q,
                  float *scores, softmax *state) {
    if (block->type == GGML_TYPE_Q8_0) {
        set->bytes->pack_keys(block, staged);
        set->bytes->score(block, staged, (const char *)q, scores, state);
    } else {
        stage_for_many(floats, block, staged);
        floats->score(block, q, scores, state);
    }
}

static void accumulate(const isa *set, const float_kernels *floats, cell_block *block, float *staged, float *out,
                       const float *scores, softmax *state) {
    if (packs_values(set, block->type)) {
        set->bytes->pack_values(block, staged);
        set->bytes->accumulate_values(block, staged, out, scores, state);
    } else {
        stage_for_many(floats, block, staged);
        floats->accumulate_values(block, out, scores, state);
    }
}

// One sweep over the keys, for the scores, or over the values, for the outputs.
static void sweep(const isa *set, const struct ggml_tensor *node, bool keys, const bundle *b, scratch *own) {
    const struct ggml_tensor *cache = node->src[keys ? 1 : 2];
    const float_kernels *floats = floats_for(set, node);
    size_t offsets[MAX_PIECES];
    const int span = span_of(set, node, b), per_cell = list_offsets(cache, b, offsets);
    const size_t score_bytes = b->heads * b->count * span * sizeof(float);
    cell_block block = {.queries = b->count, .size = (int)cache->ne[0]};
    memcpy(&block.params, node->op_params + SAVED_PARAMS, sizeof block.params);
    float *scores = own->scores;
    const char *both[2][MAX_CELLS];
    find_rows(cache, b, b->first, span, first_row(cache, b), both[0]);
    for (int64_t column = b->first, turn = 0; column < b->last; column += span, turn ^= 1) {
        const char *const *rows = both[turn], **next_rows = both[!turn];
        find_rows(cache, b, column + span, span, rows[span - 1], next_rows);
        // In the order of memory. Each head's turn fetches its share.
        for (int i = 0; i < per_cell; i++)
            for (int c = 0; c < span; c++) own->ahead[c * per_cell + i] = next_rows[c] + offsets[i];
        int pieces = span * per_cell;
        // So many scores have left L2.
        for (size_t at = 0; b->count > MAX_DIRECT && at < score_bytes; at += FETCH_BYTES)
            own->ahead[pieces++] = (const char *)scores + score_bytes + at;
        const int share = (int)ceil_div(pieces, b->heads);
        block.column = column, block.cells = (int)smaller(span, b->last - column);
        for (int head = 0; head < b->heads; head++, scores += b->count * score_stride(&block)) {
            block.type = cache->type;
            for (size_t c = 0, offset = head * cache->nb[2]; c < (size_t)span; c++) block.rows[c] = rows[c] + offset;
            block.ahead = own->ahead + smaller(head * share, pieces);
            block.ahead_count = (int)smaller(share, own->ahead + pieces - block.ahead);
            float *vectors = own->vectors + head * b->count * block.size;
            softmax *state = own->state + head * b->count;
            if (keys) score(set, floats, &block, own->staged, vectors, scores, state);
            else accumulate(set, floats, &block, own->staged, vectors, scores, state);
        }
    }
}

// One head's queries, into the room that their floats would take.
static void round_queries(const act_format *format, const float *const *q, int count, int64_t size, char *rounded) {
    for (int i = 0; i < count; i++) {
        const int first = i - i % MAX_TILE;
        char *to = rounded + (first * size / format->length + i - first) * format->size;
        format->quantize(q[i], size, to, smaller(count - first, MAX_TILE) * format->size);
    }
}

static void attend(const isa *set, const struct ggml_tensor *node, const bundle *b, scratch *own) {
    const int64_t key_size = node->src[1]->ne[0], size = node->src[2]->ne[0];
    const int queries = b->count * b->heads;
    for (int i = 0; i < queries; i++) {
        begin_softmax(&own->state[i], b->mask[i], b->sink[i]);
        float *to = own->vectors + i * key_size;
        if (node->src[1]->type != GGML_TYPE_Q8_0) memcpy(to, b->q[i], key_size * sizeof(float));
        else if (i % b->count == 0) round_queries(set->bytes->queries, b->q + i, b->count, key_size, (char *)to);
    }
    sweep(set, node, true, b, own);
    for (int i = 0; i < queries; i++) find_peak(&own->state[i]);
    memset(own->vectors, 0, queries * size * sizeof(float));
    sweep(set, node, false, b, own);
    for (int i = 0; i < queries; i++) {
        const float total = total_weight(&own->state[i]), factor = total == 0 ? 0 : 1 / total;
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

// One thread's equal part of every sequence: of its heads and then of their queries. Its bundles
// are numbered, and this runs those that nobody else has claimed.
static void run_part(const workspace *work, const struct ggml_tensor *node, int part, int parts, scratch *own) {
    const struct ggml_tensor *q = node->src[0];
    const int64_t kv_heads = node->src[1]->ne[2], sharing = q->ne[2] / kv_heads, tokens = q->ne[3] * q->ne[1];
    const int64_t most = most_queries(node);
    atomic_int *next = &work->claimed[part].value;
    int number = 0, claimed = atomic_fetch_add(next, 1);
    for (int64_t start = 0, stop = 0; start < tokens; start = stop) {
        const int32_t *cells = view_of(node, start).cells;
        while (stop < tokens && view_of(node, stop).cells == cells) stop++;
        const int64_t per_head = (stop - start) * sharing, total = per_head * kv_heads,
                      end = total * (part + 1) / parts;
        for (int64_t at = total * part / parts; at < end; number++) {
            const int64_t query = at % per_head, left = smaller(per_head - query, end - at);
            const int count = (int)ceil_div(left, ceil_div(left, most));
            const int heads =
                count < per_head ? 1 : (int)smaller(smaller(most / count, MAX_HEADS), (end - at) / per_head);
            if (number == claimed) {
                bundle b = {.count = count, .heads = heads, .first_head = at / per_head};
                gather(&b, node, start * sharing + query);
                attend(work->set, node, &b, own);
                claimed = atomic_fetch_add(next, 1);
            }
            at += count * heads;
        }
    }
}

// A thread runs its own part, and then helps the others with theirs.
void dg_attention(struct ggml_tensor *node, int thread, int threads, void *shared) {
    workspace *work = shared;
    scratch *own = (scratch *)(work->attention_scratch + thread * dg_attention_scratch(node));
    // A short pass has hardly a bundle to spare, and asking every thread would cost more.
    const int helped = ggml_nrows(node) > threads * MAX_QUERIES ? threads : 1;
    for (int i = 0; i < helped; i++) run_part(work, node, (thread + i) % threads, threads, own);
    leave(work, threads);
}
