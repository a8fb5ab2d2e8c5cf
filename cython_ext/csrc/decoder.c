// Rows go through all layers a tile at a time. Each thread normalises and quantises the input for
// itself, which takes less time than a barrier would, and multiplies a fixed share of each matrix.
#include "decoder.h"

#include <math.h>
#include <stdlib.h>

#include "ops.h"
#include "store.h"

// A layer's tensors. The matrices come first. Those from Q_NORM on may be NULL.
enum { Q, K, V, O, GATE, UP, DOWN, ATTN_NORM, FFN_NORM, Q_NORM, K_NORM, Q_BIAS, K_BIAS, V_BIAS };
enum { MATRICES = DOWN + 1, MAX_HEAD = 256, MOST_QUERIES = 8, WARMED_BYTES = 16 << 10 };

struct dg_decoder {
    counter arrived;
    decoder_spec spec;
    const isa *set;
    matrix_store store;
    const packed_matrix **matrices, *head;
    // `context` zeros and then eight of minus infinity. A row's mask starts as far in as suits its position.
    uint16_t *mask;
    // For the rows of a tile, shared by the threads. `turns` has RoPE's cosines and then its sines.
    float *x, *turns, *queries, *attended, *gated;
    // Each thread's own, `own_floats` apart.
    float *own;
    size_t own_floats;
    const decoder_row *rows;
    int count;
    const head_rows *head_rows;
};

// One thread at work on one tile.
typedef struct {
    dg_decoder *decoder;
    int thread, threads, barriers;
    const decoder_row *rows;
    int n;
    // What the next product multiplies, and the format in which `activations` holds that already.
    const float *input;
    const act_format *quantized_as;
    float *normed, *up, *scores;
    char *activations;
} worker;

typedef struct {
    int64_t first, last;
} span;

// The floats of a tile of the widest vectors. No format of activations takes more room.
static size_t tile_floats(const decoder_spec *s) {
    const int queries = s->heads * s->head_size, wider = s->hidden > s->ffn ? s->hidden : s->ffn;
    return MAX_TILE * GGML_PAD((size_t)(wider > queries ? wider : queries), 256);
}

static const float *vector_of(const decoder_spec *s, int layer, int role) {
    const struct ggml_tensor *tensor = s->layer_tensors[layer * LAYER_TENSORS + role];
    return tensor ? tensor->data : NULL;
}

dg_decoder *dg_decoder_new(int set, int threads, const decoder_spec *spec) {
    dg_decoder *d = zeroed_lines(sizeof *d);
    if (!d) return NULL;
    d->spec = *spec, d->set = dg_isa_at(set);
    const size_t tile = tile_floats(spec);
    d->own_floats = 3 * tile + MOST_QUERIES * GGML_PAD(spec->context, 16);
    d->x = zeroed_lines((5 * tile + threads * d->own_floats) * sizeof(float));
    d->mask = calloc(spec->context + 8, sizeof *d->mask);
    d->matrices = calloc(spec->layers * MATRICES, sizeof *d->matrices);
    bool whole = d->x && d->mask && d->matrices;
    for (int i = 0; whole && i < spec->layers * MATRICES; i++) {
        const struct ggml_tensor *weights = spec->layer_tensors[i / MATRICES * LAYER_TENSORS + i % MATRICES];
        whole = (d->matrices[i] = dg_store_get(&d->store, d->set, weights));
    }
    if (!whole || !(d->head = dg_store_get(&d->store, d->set, spec->head))) {
        dg_decoder_free(d);
        return NULL;
    }
    d->turns = d->x + tile, d->queries = d->x + 2 * tile, d->attended = d->x + 3 * tile;
    d->gated = d->x + 4 * tile, d->own = d->x + 5 * tile;
    for (int i = 0; i < 8; i++) d->mask[spec->context + i] = HALF_MINUS_INF;
    return d;
}

void dg_decoder_free(dg_decoder *d) {
    if (!d) return;
    dg_store_free(&d->store);
    free(d->x);
    free(d->mask);
    free(d->matrices);
    free(d);
}

void dg_decoder_begin(dg_decoder *d, const decoder_row *rows, int count, const head_rows *head) {
    d->rows = rows, d->count = count, d->head_rows = head;
    atomic_store(&d->arrived.value, 0);
}

// This thread's part of `count` things, which is cut at multiples of `unit`.
static span share_of(const worker *w, int64_t count, int unit) {
    const int64_t units = ceil_div(count, unit);
    return (span){units * w->thread / w->threads * unit, smaller(units * (w->thread + 1) / w->threads * unit, count)};
}

static span rows_of(const worker *w, const packed_matrix *matrix) { return share_of(w, matrix->rows, MAX_GROUP); }

// Wait for the others. Memory is idle meanwhile, so it fetches the start of this thread's share of `next`.
static void meet(worker *w, const packed_matrix *next) {
    if (next) {
        const char *weights = next->data + rows_of(w, next).first / next->group * next->group_size;
        for (int at = 0; at < WARMED_BYTES; at += 64) __builtin_prefetch(weights + at, 0, 2);
    }
    barrier(&w->decoder->arrived, ++w->barriers * w->threads);
}

static void rms_norm(const float *x, const float *weights, int size, float epsilon, float *out) {
    float sums[16] = {0}, sum = 0;
    for (int at = 0; at < size; at += 16)
        for (int i = 0; i < 16; i++) sums[i] += x[at + i] * x[at + i];
    for (int i = 0; i < 16; i++) sum += sums[i];
    const float factor = 1 / sqrtf(sum / (float)size + epsilon);
    for (int i = 0; i < size; i++) out[i] = x[i] * factor * weights[i];
}

static void set_input(worker *w, const float *input) { w->input = input, w->quantized_as = NULL; }

static void set_normed_input(worker *w, const float *weights) {
    const decoder_spec *s = &w->decoder->spec;
    for (int r = 0; r < w->n; r++)
        rms_norm(w->decoder->x + r * s->hidden, weights, s->hidden, s->epsilon, w->normed + r * s->hidden);
    set_input(w, w->normed);
}

// One group of a matrix's rows times the input.
static void multiply(worker *w, const packed_matrix *matrix, int64_t group, float (*sums)[MAX_GROUP]) {
    const act_format *format = matrix->format->activations;
    if (w->quantized_as != format)
        for (int r = 0; r < w->n; r++)
            format->quantize(w->input + r * matrix->columns, matrix->columns, w->activations + r * format->size,
                             w->n * format->size);
    w->quantized_as = format;
    for (int r = 0; r < w->n; r++) memset(sums[r], 0, sizeof sums[r]);
    matrix->format->tile(matrix->data + group * matrix->group_size, matrix->columns, w->activations, w->n, sums);
}

// Some of a matrix's rows times the input. `out` is where the first of them goes, and is added to if `add`.
static void project(worker *w, const packed_matrix *matrix, span rows, float *out, size_t stride, bool add) {
    for (int64_t row = rows.first; row < rows.last; row += matrix->group, out += matrix->group) {
        float sums[MAX_TILE][MAX_GROUP];
        multiply(w, matrix, row / matrix->group, sums);
        for (int r = 0; r < w->n; r++)
            for (int i = 0; i < matrix->group; i++) out[r * stride + i] = sums[r][i] + (add ? out[r * stride + i] : 0);
    }
}

static void embed(worker *w) {
    const dg_decoder *d = w->decoder;
    const decoder_spec *s = &d->spec;
    for (int r = w->thread; r < w->n; r += w->threads) {
        const char *stored = (const char *)s->embedding->data + w->rows[r].token * s->embedding->nb[1];
        if (s->embedding->type == GGML_TYPE_F32) memcpy(d->x + r * s->hidden, stored, s->hidden * sizeof(float));
        else ggml_get_type_traits(s->embedding->type)->to_float(stored, d->x + r * s->hidden, s->hidden);
        float *turns = d->turns + r * s->head_size;
        for (int i = 0, half = s->head_size / 2; i < half; i++) {
            const float angle = (float)w->rows[r].position * s->frequencies[i];
            turns[i] = cosf(angle), turns[half + i] = sinf(angle);
        }
    }
}

static void rotate(const decoder_spec *s, const float *turns, float *head) {
    const int half = s->head_size / 2, step = s->turns_neighbours ? 2 : 1, apart = s->turns_neighbours ? 1 : half;
    for (int i = 0; i < half; i++) {
        const float a = head[i * step], b = head[i * step + apart], cosine = turns[i], sine = turns[half + i];
        head[i * step] = a * cosine - b * sine, head[i * step + apart] = a * sine + b * cosine;
    }
}

// A position's keys, if `role` is K, or its values.
static uint16_t *cell(const decoder_spec *s, const decoder_row *row, int layer, int head, int role, int position) {
    const size_t run = ((size_t)layer * s->kv_heads + head) * 2 + (role == V);
    return (uint16_t *)row->pages[position / PAGE_CELLS] + (run * PAGE_CELLS + position % PAGE_CELLS) * s->head_size;
}

// A thread takes whole heads, so that it can rotate and store them with no barrier between.
static void project_heads(worker *w, int layer) {
    const dg_decoder *d = w->decoder;
    const decoder_spec *s = &d->spec;
    const int size = s->head_size;
    const span own = share_of(w, s->heads + 2 * s->kv_heads, 1);
    for (int at = (int)own.first; at < own.last; at++) {
        const int role = at < s->heads ? Q : K + (at - s->heads) / s->kv_heads;
        const int head = role == Q ? at : (at - s->heads) % s->kv_heads;
        const float *bias = vector_of(s, layer, Q_BIAS + role);
        const float *norm = role == V ? NULL : vector_of(s, layer, Q_NORM + role);
        float out[MAX_TILE][MAX_HEAD];
        project(w, d->matrices[layer * MATRICES + role], (span){head * size, (head + 1) * size}, *out, MAX_HEAD, false);
        for (int r = 0; r < w->n; r++) {
            for (int i = 0; bias && i < size; i++) out[r][i] += bias[head * size + i];
            if (norm) rms_norm(out[r], norm, size, s->epsilon, out[r]);
            if (role != V) rotate(s, d->turns + r * size, out[r]);
            if (role == Q) memcpy(d->queries + (r * s->heads + head) * size, out[r], size * sizeof(float));
            else ggml_fp32_to_fp16_row(out[r], cell(s, &w->rows[r], layer, head, role, w->rows[r].position), size);
        }
    }
}

// One row's `queries` of one KV head: over the keys for their scores, or over the values for their outputs.
static void sweep(worker *w, const decoder_row *row, int layer, int head, int role, int queries, float *vectors,
                  softmax *state) {
    enum { SPAN = PAGE_CELLS / 2 };
    const decoder_spec *s = &w->decoder->spec;
    const float_kernels *floats = w->decoder->set->floats;
    const int cells = GGML_PAD(row->position + 1, 8), pieces = SPAN * s->head_size * 2 / FETCH_BYTES;
    const char *ahead[SPAN * MAX_HEAD * 2 / FETCH_BYTES];
    cell_block block = {.queries = queries,
                        .size = s->head_size,
                        .type = GGML_TYPE_F16,
                        .ahead = ahead,
                        .ahead_count = pieces,
                        .params = {.scale = 1 / sqrtf((float)s->head_size)}};
    for (int at = 0; at < cells; at += SPAN) {
        const uint16_t *first = cell(s, row, layer, head, role, at);
        const uint16_t *next =
            at + SPAN < cells ? cell(s, row, layer, head, role, at + SPAN) : cell(s, row, layer, head, V, 0);
        block.column = at, block.cells = (int)smaller(SPAN, cells - at);
        for (int c = 0; c < SPAN; c++) block.rows[c] = (const char *)(first + c * s->head_size);
        for (int i = 0; i < pieces; i++) ahead[i] = (const char *)next + i * FETCH_BYTES;
        if (role == K) floats->score(&block, vectors, w->scores + at * queries, state);
        else floats->accumulate_values(&block, vectors, w->scores + at * queries, state);
    }
}

static void attend(worker *w, int layer) {
    const dg_decoder *d = w->decoder;
    const decoder_spec *s = &d->spec;
    const int size = s->head_size, sharing = s->heads / s->kv_heads;
    // By KV head, then by row, and then by the queries that share that head.
    const span own = share_of(w, s->heads * w->n, 1);
    for (int at = (int)own.first, queries; at < own.last; at += queries) {
        const int head = at / sharing / w->n, r = at / sharing % w->n;
        const int offset = (r * s->heads + head * sharing + at % sharing) * size;
        const decoder_row *row = &w->rows[r];
        const uint16_t *mask = d->mask + s->context - (row->position + 1);
        queries = (int)smaller(smaller(sharing - at % sharing, own.last - at), MOST_QUERIES);
        softmax state[MOST_QUERIES];
        float *out = d->attended + offset;
        for (int i = 0; i < queries; i++) begin_softmax(&state[i], mask, -INFINITY);
        sweep(w, row, layer, head, K, queries, d->queries + offset, state);
        for (int i = 0; i < queries; i++) find_peak(&state[i]);
        memset(out, 0, queries * size * sizeof(float));
        sweep(w, row, layer, head, V, queries, out, state);
        for (int i = 0; i < queries; i++) {
            const float total = total_weight(&state[i]);
            for (int j = 0; j < size; j++) out[i * size + j] /= total;
        }
    }
}

static void add_to_residual(worker *w, const packed_matrix *matrix, const float *input) {
    const span own = rows_of(w, matrix);
    set_input(w, input);
    project(w, matrix, own, w->decoder->x + own.first, matrix->rows, true);
}

static void gate(worker *w, const packed_matrix *const *matrices) {
    const dg_decoder *d = w->decoder;
    const int ffn = d->spec.ffn;
    const span own = rows_of(w, matrices[GATE]);
    project(w, matrices[GATE], own, d->gated + own.first, ffn, false);
    project(w, matrices[UP], own, w->up, ffn, false);
    for (int r = 0; r < w->n; r++)
        d->set->floats->swiglu(d->gated + r * ffn + own.first, w->up + r * ffn, own.last - own.first);
}

static void score_group(worker *w, int64_t group, float *const *logits) {
    const packed_matrix *head = w->decoder->head;
    float sums[MAX_TILE][MAX_GROUP];
    multiply(w, head, group, sums);
    const int64_t first = group * head->group;
    for (int r = 0; r < w->n; r++)
        memcpy(logits[r] + first, sums[r], smaller(head->group, head->rows - first) * sizeof(float));
}

static void score_head(worker *w) {
    const dg_decoder *d = w->decoder;
    const decoder_spec *s = &d->spec;
    const head_rows *wanted = d->head_rows;
    const int group = d->head->group;
    float *logits[MAX_TILE];
    int n = 0;
    for (int r = 0; r < w->n; r++) {
        if (!w->rows[r].logits) continue;
        rms_norm(d->x + r * s->hidden, s->final_norm->data, s->hidden, s->epsilon, w->normed + n * s->hidden);
        logits[n++] = w->rows[r].logits;
    }
    w->n = n;
    set_input(w, w->normed);
    const span own = share_of(w, wanted->leading ? wanted->leading : d->head->rows, MAX_GROUP);
    for (int64_t row = own.first; row < own.last; row += group) score_group(w, row / group, logits);
    for (int i = w->thread; i < wanted->count; i += w->threads)
        if (opens_group(wanted, i, group)) score_group(w, wanted->extra[i] / group, logits);
}

static void run_tile(worker *w) {
    const dg_decoder *d = w->decoder;
    const decoder_spec *s = &d->spec;
    bool wants_logits = false;
    for (int r = 0; r < w->n; r++) wants_logits |= w->rows[r].logits != NULL;
    embed(w);
    for (int layer = 0; layer < s->layers; layer++) {
        const packed_matrix *const *matrices = d->matrices + layer * MATRICES;
        meet(w, w->thread ? NULL : matrices[Q]);
        set_normed_input(w, vector_of(s, layer, ATTN_NORM));
        project_heads(w, layer);
        if (layer == s->layers - 1 && !wants_logits) return;
        meet(w, NULL);
        attend(w, layer);
        meet(w, matrices[O]);
        add_to_residual(w, matrices[O], d->attended);
        meet(w, matrices[GATE]);
        set_normed_input(w, vector_of(s, layer, FFN_NORM));
        gate(w, matrices);
        meet(w, matrices[DOWN]);
        add_to_residual(w, matrices[DOWN], d->gated);
    }
    meet(w, NULL);
    score_head(w);
}

void dg_decode(struct ggml_tensor *unused, int thread, int threads, void *decoder) {
    dg_decoder *d = decoder;
    const size_t tile = tile_floats(&d->spec);
    float *own = d->own + thread * d->own_floats;
    worker w = {d,
                thread,
                threads,
                .normed = own,
                .up = own + tile,
                .scores = own + 3 * tile,
                .activations = (char *)(own + 2 * tile)};
    // In tiles of nearly equal size.
    for (int done = 0, tiles = (int)ceil_div(d->count, MAX_TILE); tiles; tiles--) {
        w.rows = d->rows + done, w.n = (d->count - done) / tiles;
        done += w.n;
        run_tile(&w);
        if (tiles > 1) meet(&w, NULL);
    }
}
