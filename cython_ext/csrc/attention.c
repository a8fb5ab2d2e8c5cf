// Attention for a few rows. All queries of one KV head share each read of its keys and values.
//
// A query's result is the same bits whatever else is in the pass and wherever masked cells lie
// among its own: every sum runs in column order or in integers, and a masked cell adds exactly 0.
// `cells.c` puts the columns in the order of the text.
#include <math.h>

#include "avx2.h"
#include "ops.h"

#ifdef DG_X86
enum { MAX_QUERIES = 48, STAGE = 32, MAX_HEAD = 512 };

// Queries that share a KV head, and the columns of the mask that any of them sees.
typedef struct {
    int count;
    int64_t first, last, kv_head;
    const int32_t *cells;  // the cache row of each column, or NULL where they are the same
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
    return (STAGE * MAX_HEAD + MAX_QUERIES * (node->src[3]->ne[0] + 16)) * sizeof(float);
}

static inline const char *cache_row(const struct ggml_tensor *cache, const bundle *b, int64_t column) {
    const int64_t cell = b->cells ? b->cells[column] : column;
    return cell < 0 ? NULL : (const char *)cache->data + cell * cache->nb[1] + b->kv_head * cache->nb[2];
}

// Copy STAGE rows out as floats. In the cache they lie a power of two apart and evict each other.
static AVX2 void stage_rows(const struct ggml_tensor *cache, const bundle *b, int64_t column, float *stage) {
    const int size = (int)cache->ne[0];
    const size_t bytes = ggml_row_size(cache->type, size);
    for (int64_t c = column; c < column + STAGE; c++, stage += size) {
        const char *ahead = c + 16 < b->last ? cache_row(cache, b, c + 16) : NULL;
        for (size_t i = 0; ahead && i < bytes; i += 64) _mm_prefetch(ahead + i, _MM_HINT_T0);
        const char *row = c < b->last ? cache_row(cache, b, c) : NULL;
        if (!row) {
            memset(stage, 0, size * sizeof(float));
        } else if (cache->type == GGML_TYPE_F16) {
            for (int i = 0; i < size; i += 8) _mm256_storeu_ps(stage + i, load_halves(row + 2 * i));
        } else if (cache->type == GGML_TYPE_F32) {
            memcpy(stage, row, bytes);
        } else {
            for (int i = 0; i < size; i += 8) {
                const char *block = row + i / 32 * 34;
                const __m256i q = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(block + 2 + i % 32)));
                _mm256_storeu_ps(stage + i, _mm256_cvtepi32_ps(q) * _cvtsh_ss(*(const uint16_t *)block));
            }
        }
    }
}

// `n` queries against the staged keys, four keys at a time.
AVX2_INLINE void score(int n, const float *const *q, float *const *scores, int64_t column, const float *keys, int size, int cells) {
    for (int c = 0; c < cells; c += 4, keys += 4 * size) {
        __m256 sums[3][4];
        UNROLL for (int i = 0; i < 4 * n; i++) sums[i / 4][i % 4] = _mm256_setzero_ps();
        for (int d = 0; d < size; d += 8) {
            UNROLL for (int j = 0; j < 4; j++) {
                __m256 key = _mm256_loadu_ps(keys + j * size + d);
                __asm__("" : "+x"(key));  // one load, not one for each query
                UNROLL for (int i = 0; i < n; i++) sums[i][j] = _mm256_fmadd_ps(_mm256_loadu_ps(q[i] + d), key, sums[i][j]);
            }
        }
        UNROLL for (int i = 0; i < n; i++) {
            const __m256 *s = sums[i];
            const __m256 a = _mm256_unpacklo_ps(s[0], s[1]) + _mm256_unpackhi_ps(s[0], s[1]);
            const __m256 b = _mm256_unpacklo_ps(s[2], s[3]) + _mm256_unpackhi_ps(s[2], s[3]);
            const __m256 four = _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
            _mm_storeu_ps(scores[i] + column + c, _mm256_castps256_ps128(four) + _mm256_extractf128_ps(four, 1));
        }
    }
}

// Add the staged values to `vectors` * 8 outputs, from `d` on, of `n` queries.
AVX2_INLINE void mix_part(int n, int vectors, int d, float *const *out, float *const *weights, int64_t column, const float *values, int size, int cells) {
    __m256 sums[3][4];
    UNROLL for (int i = 0; i < n; i++) UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = _mm256_loadu_ps(out[i] + d + 8 * j);
    for (int c = 0; c < cells; c++) {
        UNROLL for (int j = 0; j < vectors; j++) {
            __m256 value = _mm256_loadu_ps(values + c * size + d + 8 * j);
            __asm__("" : "+x"(value));
            UNROLL for (int i = 0; i < n; i++) sums[i][j] = _mm256_fmadd_ps(_mm256_set1_ps(weights[i][column + c]), value, sums[i][j]);
        }
    }
    UNROLL for (int i = 0; i < n; i++) UNROLL for (int j = 0; j < vectors; j++) _mm256_storeu_ps(out[i] + d + 8 * j, sums[i][j]);
}

AVX2_INLINE void mix(int n, float *const *out, float *const *weights, int64_t column, const float *values, int size, int cells) {
    int d = 0;
    for (; d + 32 <= size; d += 32) mix_part(n, 4, d, out, weights, column, values, size, cells);
    for (; d < size; d += 8) mix_part(n, 1, d, out, weights, column, values, size, cells);
}

// Turn scores into unnormalised weights, and return their sum.
static AVX2 float exponentiate(const bundle *b, int query, attention_params params) {
    float *scores = b->scores[query];
    if (params.softcap != 0)
        for (int64_t c = b->first; c < b->last; c++) scores[c] = params.softcap * tanhf(scores[c] * params.scale / params.softcap);
    const __m256 scale = _mm256_set1_ps(params.softcap != 0 ? 1 : params.scale);
    __m256 peaks = _mm256_set1_ps(b->sink[query]);
    for (int64_t c = b->first; c < b->last; c += 8) {
        const __m256 x = _mm256_fmadd_ps(_mm256_loadu_ps(scores + c), scale, load_halves(b->mask[query] + c));
        _mm256_storeu_ps(scores + c, x);
        peaks = _mm256_max_ps(peaks, x);
    }
    const float peak = fmaxf(lane_max(peaks), -3e38f), unit = 1 << 30;
    __m256i sums = _mm256_setzero_si256();
    for (int64_t c = b->first; c < b->last; c += 8) {
        const __m256 weights = exp_negative(_mm256_loadu_ps(scores + c) - peak);
        _mm256_storeu_ps(scores + c, weights);
        const __m256i fixed = _mm256_cvtps_epi32(weights * unit);
        sums += _mm256_srli_epi64(fixed, 32) + (fixed & _mm256_set1_epi64x(UINT32_MAX));
    }
    return (float)(sums[0] + sums[1] + sums[2] + sums[3]) / unit + expf(b->sink[query] - peak);
}

#define BY_THREES(count, step, ...)                                \
    for (int i = 0; i < (count); i += 3) {                         \
        if ((count) - i >= 3) step(3, __VA_ARGS__);                \
        else if ((count) - i == 2) step(2, __VA_ARGS__);           \
        else step(1, __VA_ARGS__);                                 \
    }

static AVX2 void attend(const struct ggml_tensor *node, const bundle *b, float *stage) {
    const struct ggml_tensor *k = node->src[1], *v = node->src[2];
    attention_params params;
    memcpy(&params, node->op_params + SAVED_PARAMS, sizeof params);
    for (int64_t c = b->first; c < b->last; c += STAGE) {
        stage_rows(k, b, c, stage);
        BY_THREES(b->count, score, b->q + i, b->scores + i, c, stage, (int)k->ne[0], b->last - c < STAGE ? (int)(b->last - c) : STAGE)
    }
    float totals[MAX_QUERIES];
    for (int i = 0; i < b->count; i++) {
        totals[i] = exponentiate(b, i, params);
        memset(b->out[i], 0, v->ne[0] * sizeof(float));
    }
    for (int64_t c = b->first; c < b->last; c += STAGE) {
        stage_rows(v, b, c, stage);
        BY_THREES(b->count, mix, b->out + i, b->scores + i, c, stage, (int)v->ne[0], b->last - c < STAGE ? (int)(b->last - c) : STAGE)
    }
    for (int i = 0; i < b->count; i++) {
        const float factor = totals[i] == 0 ? 0 : 1 / totals[i];
        for (int d = 0; d < v->ne[0]; d++) b->out[i][d] *= factor;
    }
}

AVX2_INLINE bool hides_eight(const uint16_t *mask) {
    return _mm_movemask_epi8(_mm_cmpeq_epi16(_mm_loadu_si128((const void *)mask), _mm_set1_epi16((short)HALF_MINUS_INF))) == 0xffff;
}

static AVX2 void widen_to_visible(bundle *b, const uint16_t *mask, int64_t columns) {
    int64_t first = 0, last = columns;
    while (first < b->first && hides_eight(mask + first)) first += 8;
    while (last > b->last && hides_eight(mask + last - 8)) last -= 8;
    b->first = first, b->last = last;
}

static row_view view_of(const struct ggml_tensor *node, int64_t slice, int64_t row) {
    const struct ggml_tensor *mask = node->src[3], *cells = node->src[5];
    const row_view *views;
    memcpy(&views, node->op_params + ROW_VIEWS, sizeof views);
    if (views) return views[slice * node->src[0]->ne[1] + row];
    return (row_view){
        cells ? (const int32_t *)((const char *)cells->data + slice * cells->nb[1]) : NULL,
        (const uint16_t *)((const char *)mask->data + row * mask->nb[1] + slice % mask->ne[3] * mask->nb[3]),
        mask->ne[0],
    };
}

void dg_attention(struct ggml_tensor *node, int thread, int threads, void *shared) {
    const struct ggml_tensor *q = node->src[0], *sinks = node->src[4];
    const workspace *work = shared;
    const int64_t kv_heads = node->src[1]->ne[2], sharing = q->ne[2] / kv_heads;
    const int64_t per_head = q->ne[3] * q->ne[1] * sharing, total = per_head * kv_heads;
    float *stage = (float *)(work->attention_scratch + thread * dg_attention_scratch(node));

    // Shares are cut by KV head, so each thread gets a part of every sequence, long or short.
    const int64_t end = total * (thread + 1) / threads;
    for (int64_t at = total * thread / threads; at < end;) {
        bundle b;
        b.count = 0, b.kv_head = at / per_head;
        do {
            const int64_t token = at % per_head / sharing, slice = token / q->ne[1], row = token % q->ne[1];
            const int64_t head = b.kv_head * sharing + at % sharing;
            const row_view view = view_of(node, slice, row);
            if (b.count == 0) b.cells = view.cells, b.first = view.columns, b.last = 0;
            if (view.cells != b.cells) break;
            const int i = b.count++;
            b.q[i] = (const float *)((const char *)q->data + row * q->nb[1] + head * q->nb[2] + slice * q->nb[3]);
            b.mask[i] = view.mask;
            b.out[i] = (float *)((char *)node->data + head * node->nb[1] + row * node->nb[2] + slice * node->nb[3]);
            b.scores[i] = stage + STAGE * MAX_HEAD + i * (view.columns + 16);
            b.sink[i] = sinks ? ((const float *)sinks->data)[head] : -INFINITY;
            if (i == 0 || b.mask[i] != b.mask[i - 1]) widen_to_visible(&b, b.mask[i], view.columns);
        } while (++at < end && at % per_head && b.count < MAX_QUERIES);
        attend(node, &b, stage);
    }
}
#else
bool dg_attention_supports(const struct ggml_tensor *node) { return (void)node, false; }
size_t dg_attention_scratch(const struct ggml_tensor *node) { return (void)node, 0; }
void dg_attention(struct ggml_tensor *node, int thread, int threads, void *work) { (void)node, (void)thread, (void)threads, (void)work; }
#endif
