// The inner loops of attention, and scans of a row of logits.
#pragma once
#include <math.h>

#include "delta_rule.h"
#include "vectors.h"

typedef uint64_t longs __attribute__((vector_size(4 * LANES)));

INLINE size_t cached_bytes(enum ggml_type type, size_t values) {
    return type == GGML_TYPE_F32 ? 4 * values : type == GGML_TYPE_F16 ? 2 * values : values / 32 * 34;
}

// LANES values of a cache row from `from` + `at` on, where `from` starts a run. Every type converts exactly.
INLINE floats load_cached(enum ggml_type type, const char *row, size_t from, size_t at) {
    row += cached_bytes(type, from) + cached_bytes(type, at);
    if (type == GGML_TYPE_F32) return load_floats(row);
    if (type == GGML_TYPE_F16) return load_halves(row);
    return to_floats(load_bytes(row + 2 + at % 32)) * load_halves(row)[0];
}

// The vectors that are read together, so that they share a scale.
INLINE int run_of(enum ggml_type type) { return type == GGML_TYPE_Q8_0 ? 32 / LANES : 1; }

// Spreads a block's prefetches evenly over the parts of its work.
typedef struct {
    const char *const *next, *const *stop, *const *end;
    int share;
} fetcher;

INLINE fetcher fetch_over(const cell_block *block, int parts) {
    return (fetcher){block->ahead, block->ahead, block->ahead + block->ahead_count,
                     (block->ahead_count + parts - 1) / parts};
}

INLINE void fetch_one(fetcher *f) {
    if (f->next == f->stop) return;
    UNROLLED (int i = 0; i < FETCH_BYTES; i += 64) __builtin_prefetch(*f->next + i, 0, 2);
    f->next++;
}

INLINE void begin_part(fetcher *f) {
    while (f->next != f->stop) fetch_one(f);
    f->stop = f->end - f->stop > f->share ? f->stop + f->share : f->end;
}

#define BY_TYPE(block, function, ...)                                                     \
    if ((block)->type == GGML_TYPE_F16) function(GGML_TYPE_F16, block, __VA_ARGS__);      \
    else if ((block)->type == GGML_TYPE_F32) function(GGML_TYPE_F32, block, __VA_ARGS__); \
    else function(GGML_TYPE_Q8_0, block, __VA_ARGS__)

// As many queries at a time as the registers hold. One more than that goes as two halves.
#ifdef FEW_REGISTERS
enum { AT_ONCE = 3 };
#else
enum { AT_ONCE = 4 };
#endif
#define BY_QUERIES(count, function, ...)                                             \
    for (int i = 0, left; (left = (count) - i) > 0;) {                               \
        if (left == 1) function(1, __VA_ARGS__), i += 1;                             \
        else if (left == 2 || left == AT_ONCE + 1) function(2, __VA_ARGS__), i += 2; \
        else if (left == 3) function(3, __VA_ARGS__), i += 3;                        \
        else function(AT_ONCE, __VA_ARGS__), i += AT_ONCE;                           \
    }

INLINE int query_groups(const cell_block *block) { return (block->queries + AT_ONCE - 1) / AT_ONCE; }

INLINE void stage_as(enum ggml_type type, const cell_block *block, float *staged) {
    const size_t size = block->size;
    for (int c = 0; c < block->cells; c++, staged += size) {
        const char *row = block->rows[c];
        for (size_t d = 0; d < size; d += run_of(type) * LANES)
            UNROLLED (int at = 0; at < run_of(type) * LANES; at += LANES)
                store_floats(staged + d + at, load_cached(type, row, d, at));
    }
}

static TARGET void stage(const cell_block *block, float *staged) { BY_TYPE(block, stage_as, staged); }

// Adds `vectors` vectors, from `d` on, of `n` queries times four keys.
INLINE void score_part(int n, int vectors, size_t d, enum ggml_type type, const char *const *keys, const float *q,
                       size_t size, floats sums[][4]) {
    UNROLLED (int at = 0; at < vectors * LANES; at += LANES) {
        floats queries[AT_ONCE];
        UNROLLED (int i = 0; i < n; i++) {
            queries[i] = load_floats(q + i * size + d + at);
            HOLD(queries[i]);
        }
        UNROLLED (int j = 0; j < 4; j++) {
            floats key = load_cached(type, keys[j], d, at);
            HOLD(key);
            UNROLLED (int i = 0; i < n; i++) sums[i][j] = multiply_add(queries[i], key, sums[i][j]);
        }
    }
}

INLINE void score_some(int n, enum ggml_type type, const cell_block *block, const float *q, float *scores,
                       size_t stride, fetcher *f) {
    const size_t size = block->size;
    const int step = run_of(type) > 2 ? run_of(type) : 2;
    for (int c = 0; c < block->cells; c += 4) {
        const char *keys[4] = {block->rows[c], block->rows[c + 1], block->rows[c + 2], block->rows[c + 3]};
        floats sums[AT_ONCE][4];
        UNROLLED (int i = 0; i < 4 * n; i++) sums[i / 4][i % 4] = (floats){0};
        begin_part(f);
        size_t d = 0;
        for (; d + step * LANES <= size; d += step * LANES) {
            fetch_one(f);
            score_part(n, step, d, type, keys, q, size, sums);
        }
        if (type != GGML_TYPE_Q8_0 && d < size) score_part(n, 1, d, type, keys, q, size, sums);
        UNROLLED (int i = 0; i < n; i++) store_four_sums(scores + i * stride + c, sums[i]);
    }
}

INLINE void score_as(enum ggml_type type, const cell_block *block, const float *q, float *scores, size_t stride) {
    fetcher f = fetch_over(block, query_groups(block) * block->cells / 4);
    BY_QUERIES(block->queries, score_some, type, block, q + i * block->size, scores + i * stride, stride, &f)
    begin_part(&f);
}

static TARGET void score(const cell_block *block, const float *q, float *scores, size_t stride) {
    BY_TYPE(block, score_as, q, scores, stride);
}

// Into `vectors` vectors, from `d` on, of each of `n` queries' outputs.
INLINE void accumulate_part(int n, int vectors, size_t d, enum ggml_type type, const cell_block *block, float *out,
                            float weights[][CELL_BLOCK], fetcher *f) {
    const size_t size = block->size;
    floats sums[AT_ONCE][8];
    UNROLLED (int i = 0; i < n; i++)
        UNROLLED (int j = 0; j < vectors; j++) sums[i][j] = load_floats(out + i * size + d + LANES * j);
    for (int part = 0; part < vectors; part += 4) begin_part(f);
    for (size_t first = 0, cells = block->cells < CELL_BLOCK ? 8 : CELL_BLOCK; first < cells; first += 2) {
        fetch_one(f);
        UNROLLED (int c = 0; c < 2; c++) {
            const char *row = block->rows[first + c] + cached_bytes(type, d);
            // One register for the row, and not one for each vector's offset.
            __asm__("" : "+r"(row));
            UNROLLED (int j = 0; j < vectors; j++) {
                floats value = load_cached(type, row, 0, LANES * j);
                HOLD(value);
                UNROLLED (int i = 0; i < n; i++)
                    sums[i][j] = multiply_add(broadcast_f32(weights[i][first + c]), value, sums[i][j]);
            }
        }
    }
    UNROLLED (int i = 0; i < n; i++)
        UNROLLED (int j = 0; j < vectors; j++) store_floats(out + i * size + d + LANES * j, sums[i][j]);
}

INLINE void accumulate_some(int n, enum ggml_type type, const cell_block *block, float *out, const float *weights,
                            size_t stride, fetcher *f) {
    const size_t size = block->size;
    // A copy needs no register for each query.
    float own[AT_ONCE][CELL_BLOCK];
    UNROLLED (int i = 0; i < n; i++)
        UNROLLED (int c = 0; c < CELL_BLOCK; c += LANES)
            store_floats(own[i] + c, load_floats(weights + i * stride + c));
    size_t d = 0;
    // One query needs more sums under way to hide their latency.
    if (n == 1)
        for (; d + 8 * LANES <= size; d += 8 * LANES) accumulate_part(n, 8, d, type, block, out, own, f);
    if (run_of(type) <= 4)
        for (; d + 4 * LANES <= size; d += 4 * LANES) accumulate_part(n, 4, d, type, block, out, own, f);
    for (; d < size; d += run_of(type) * LANES) accumulate_part(n, run_of(type), d, type, block, out, own, f);
}

INLINE void accumulate_as(enum ggml_type type, const cell_block *block, float *out, const float *weights,
                          size_t stride) {
    fetcher f = fetch_over(block, query_groups(block) * ((block->size + 4 * LANES - 1) / (4 * LANES)));
    BY_QUERIES(block->queries, accumulate_some, type, block, out + i * block->size, weights + i * stride, stride, &f)
    begin_part(&f);
}

static TARGET void accumulate_values(const cell_block *block, float *out, const float *weights, size_t stride) {
    BY_TYPE(block, accumulate_as, out, weights, stride);
}

// e^x for x <= 0, within 3e-7. Exactly 0 below -87, -Inf included; NaN stays NaN.
INLINE floats exp_negative(floats x) {
    const floats shifted = multiply_add(x, broadcast_f32(1.44269504f), broadcast_f32(ROUNDER)), n = shifted - ROUNDER;
    floats r = multiply_add(n, broadcast_f32(-0.693359375f), x);
    r = multiply_add(n, broadcast_f32(2.12194440e-4f), r);
    static const float taylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    floats y = broadcast_f32(1.f / 720);
    UNROLLED (int i = 0; i < 6; i++) y = multiply_add(y, r, broadcast_f32(taylor[i]));
    y *= (floats)(((words)shifted + 127) << 23);
    return (floats)((ints)y & ~(x < -87));
}

// A vector of masked scores of which only eight exist.
INLINE floats last_eight(const float *scores, floats scale, const uint16_t *mask) {
    uint16_t halves[LANES];
    float values[LANES];
    for (int i = 0; i < LANES; i++) halves[i] = i < 8 ? mask[i] : HALF_MINUS_INF, values[i] = i < 8 ? scores[i] : 0;
    return multiply_add(load_floats(values), scale, load_halves(halves));
}

static TARGET float exponentiate(float *scores, const uint16_t *mask, int64_t count, attention_params params,
                                 float sink) {
    if (params.softcap != 0)
        for (int64_t c = 0; c < count; c++)
            scores[c] = params.softcap * tanhf(scores[c] * params.scale / params.softcap);
    const floats scale = broadcast_f32(params.softcap != 0 ? 1 : params.scale);
    floats peaks = broadcast_f32(sink);
    for (int64_t c = 0; c < count; c += LANES) {
        const floats x = c + LANES <= count ? multiply_add(load_floats(scores + c), scale, load_halves(mask + c))
                                            : last_eight(scores + c, scale, mask + c);
        store_floats(scores + c, x);
        peaks = maximum(peaks, x);
    }
    float peak = -3e38f;
    UNROLLED (int lane = 0; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    // In fixed point, since masked columns move the others from lane to lane.
    const float unit = 1 << 30;
    longs sums = {0};
    for (int64_t c = 0; c < count; c += LANES) {
        const floats weights = exp_negative(load_floats(scores + c) - peak);
        store_floats(scores + c, weights);
        const longs fixed =
            (longs) __builtin_convertvector(multiply_add(weights, broadcast_f32(unit), broadcast_f32(0.5f)), ints);
        sums += (fixed >> 32) + (fixed & UINT32_MAX);
    }
    uint64_t total = 0;
    UNROLLED (int i = 0; i < LANES / 2; i++) total += sums[i];
    return (float)total / unit + expf(sink - peak);
}

static TARGET void swiglu(float *gate, const float *up, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) {
        const floats x = load_floats(gate + at), small = exp_negative((floats)((ints)x | INT32_MIN));
        const floats above = (floats)(((ints)small & (x < 0)) | ((ints)broadcast_f32(1) & ~(x < 0)));
        store_floats(gate + at, x * above / (1 + small) * load_floats(up + at));
    }
}

static TARGET void select_largest(const float *logits, int count, int k, int32_t *indices, float *values) {
    for (int i = 0; i < k; i++) indices[i] = 0, values[i] = -INFINITY;
    for (int at = 0; at < count;) {
        const float floor = values[k - 1];
        while (at + LANES <= count && !any_above(load_floats(logits + at), floor)) at += LANES;
        for (const int end = at + LANES < count ? at + LANES : count; at < end; at++)
            if (logits[at] > values[k - 1]) insert_largest(at, logits[at], k, indices, values);
    }
}

static TARGET float sum_exponentials(const float *logits, int count, float peak) {
    floats sums = {0};
    int at = 0;
    for (; at + LANES <= count; at += LANES) sums += exp_negative(load_floats(logits + at) - peak);
    float sum = 0;
    UNROLLED (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    for (; at < count; at++) sum += expf(logits[at] - peak);
    return sum;
}

#define FLOAT_KERNELS(narrower)                                           \
    {LANES,        narrower,   stage,  score,          accumulate_values, \
     exponentiate, delta_rule, swiglu, select_largest, sum_exponentials}
