// The inner loops of attention, and scans of a row of logits.
#pragma once
#include <math.h>

#include "delta_rule.h"
#include "vectors.h"

typedef uint64_t longs __attribute__((vector_size(4 * LANES)));

// LANES values of a cache row from `at` on. Every type converts exactly.
INLINE floats load_cached(enum ggml_type type, const char *row, int at) {
    if (type == GGML_TYPE_F32) return load_floats(row + 4 * at);
    if (type == GGML_TYPE_F16) return load_halves(row + 2 * at);
    const char *block = row + at / 32 * 34;
    return to_floats(load_bytes(block + 2 + at % 32)) * load_halves(block)[0];
}

#define BY_TYPE(block, function, ...)                                                 \
    if ((block)->type == GGML_TYPE_F16) function(GGML_TYPE_F16, block, __VA_ARGS__);  \
    else if ((block)->type == GGML_TYPE_F32) function(GGML_TYPE_F32, block, __VA_ARGS__); \
    else function(GGML_TYPE_Q8_0, block, __VA_ARGS__)

// As many queries at a time as the registers hold. One more than that goes as two halves.
#ifdef FEW_REGISTERS
enum { AT_ONCE = 3 };
#else
enum { AT_ONCE = 4 };
#endif
#define BY_QUERIES(count, function, ...)                                           \
    for (int i = 0, left; (left = (count) - i) > 0;) {                             \
        if (left == 1) function(1, __VA_ARGS__), i += 1;                           \
        else if (left == 2 || left == AT_ONCE + 1) function(2, __VA_ARGS__), i += 2; \
        else if (left == 3) function(3, __VA_ARGS__), i += 3;                      \
        else function(AT_ONCE, __VA_ARGS__), i += AT_ONCE;                         \
    }

INLINE void stage_as(enum ggml_type type, const cell_block *block, float *staged) {
    const int size = block->size;
    for (int c = 0; c < block->cells; c++)
        for (int d = 0; d < size; d += LANES) store_floats(staged + c * size + d, load_cached(type, block->rows[c], d));
}

static TARGET void stage(const cell_block *block, float *staged) { BY_TYPE(block, stage_as, staged); }

INLINE void score_four(int n, enum ggml_type type, const char *const *keys, int size, const float *const *q, float *const *scores, int64_t column) {
    floats sums[AT_ONCE][4];
    UNROLL for (int i = 0; i < 4 * n; i++) sums[i / 4][i % 4] = (floats){0};
    for (int d = 0; d < size; d += LANES) {
        floats queries[AT_ONCE];
        UNROLL for (int i = 0; i < n; i++) {
            queries[i] = load_floats(q[i] + d);
            HOLD(queries[i]);
        }
        UNROLL for (int j = 0; j < 4; j++) {
            floats key = load_cached(type, keys[j], d);
            HOLD(key);
            UNROLL for (int i = 0; i < n; i++) sums[i][j] = multiply_add(queries[i], key, sums[i][j]);
        }
    }
    UNROLL for (int i = 0; i < n; i++) store_four_sums(scores[i] + column, sums[i]);
}

INLINE void score_as(enum ggml_type type, const cell_block *block, const float *const *q, float *const *scores, int64_t column) {
    for (int c = 0; c < block->cells; c += 4) BY_QUERIES(block->queries, score_four, type, block->rows + c, block->size, q + i, scores + i, column + c)
}

static TARGET void score(const cell_block *block, const float *const *q, float *const *scores, int64_t column) {
    BY_TYPE(block, score_as, q, scores, column);
}

// Into `vectors` vectors, from `d` on, of each of `n` queries' outputs.
INLINE void accumulate_part(int n, int vectors, int d, enum ggml_type type, const cell_block *block, float *const *out, float *const *weights, int64_t column) {
    floats sums[AT_ONCE][8];
    UNROLL for (int i = 0; i < n; i++) UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = load_floats(out[i] + d + LANES * j);
    for (int c = 0; c < block->cells; c++) {
        UNROLL for (int j = 0; j < vectors; j++) {
            floats value = load_cached(type, block->rows[c], d + LANES * j);
            HOLD(value);
            UNROLL for (int i = 0; i < n; i++) sums[i][j] = multiply_add(broadcast_f32(weights[i][column + c]), value, sums[i][j]);
        }
    }
    UNROLL for (int i = 0; i < n; i++) UNROLL for (int j = 0; j < vectors; j++) store_floats(out[i] + d + LANES * j, sums[i][j]);
}

INLINE void accumulate_some(int n, enum ggml_type type, const cell_block *block, float *const *out, float *const *weights, int64_t column) {
    int d = 0;
    // One query needs more sums under way to hide their latency.
    if (n == 1)
        for (; d + 8 * LANES <= block->size; d += 8 * LANES) accumulate_part(n, 8, d, type, block, out, weights, column);
    for (; d + 4 * LANES <= block->size; d += 4 * LANES) accumulate_part(n, 4, d, type, block, out, weights, column);
    for (; d < block->size; d += LANES) accumulate_part(n, 1, d, type, block, out, weights, column);
}

INLINE void accumulate_as(enum ggml_type type, const cell_block *block, float *const *out, float *const *weights, int64_t column) {
    BY_QUERIES(block->queries, accumulate_some, type, block, out + i, weights + i, column)
}

static TARGET void accumulate_values(const cell_block *block, float *const *out, float *const *weights, int64_t column) {
    BY_TYPE(block, accumulate_as, out, weights, column);
}

// e^x for x <= 0, within 3e-7. Exactly 0 below -87, -Inf included; NaN stays NaN.
INLINE floats exp_negative(floats x) {
    const floats shifted = multiply_add(x, broadcast_f32(1.44269504f), broadcast_f32(ROUNDER)), n = shifted - ROUNDER;
    floats r = multiply_add(n, broadcast_f32(-0.693359375f), x);
    r = multiply_add(n, broadcast_f32(2.12194440e-4f), r);
    static const float taylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    floats y = broadcast_f32(1.f / 720);
    UNROLL for (int i = 0; i < 6; i++) y = multiply_add(y, r, broadcast_f32(taylor[i]));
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

static TARGET float exponentiate(float *scores, const uint16_t *mask, int64_t count, attention_params params, float sink) {
    if (params.softcap != 0)
        for (int64_t c = 0; c < count; c++) scores[c] = params.softcap * tanhf(scores[c] * params.scale / params.softcap);
    const floats scale = broadcast_f32(params.softcap != 0 ? 1 : params.scale);
    floats peaks = broadcast_f32(sink);
    for (int64_t c = 0; c < count; c += LANES) {
        const floats x = c + LANES <= count ? multiply_add(load_floats(scores + c), scale, load_halves(mask + c)) : last_eight(scores + c, scale, mask + c);
        store_floats(scores + c, x);
        peaks = maximum(peaks, x);
    }
    float peak = -3e38f;
    UNROLL for (int lane = 0; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    // In fixed point, since masked columns move the others from lane to lane.
    const float unit = 1 << 30;
    longs sums = {0};
    for (int64_t c = 0; c < count; c += LANES) {
        const floats weights = exp_negative(load_floats(scores + c) - peak);
        store_floats(scores + c, weights);
        const longs fixed = (longs)__builtin_convertvector(multiply_add(weights, broadcast_f32(unit), broadcast_f32(0.5f)), ints);
        sums += (fixed >> 32) + (fixed & UINT32_MAX);
    }
    uint64_t total = 0;
    UNROLL for (int i = 0; i < LANES / 2; i++) total += sums[i];
    return (float)total / unit + expf(sink - peak);
}

static TARGET void select_largest(const float *logits, int count, int k, int32_t *indices, float *values) {
    for (int i = 0; i < k; i++) indices[i] = 0, values[i] = -INFINITY;
    for (int at = 0; at < count;) {
        const float floor = values[k - 1];
        while (at + LANES <= count && !any_above(load_floats(logits + at), floor)) at += LANES;
        for (const int end = at + LANES < count ? at + LANES : count; at < end; at++) {
            if (!(logits[at] > values[k - 1])) continue;
            int place = k - 1;
            for (; place > 0 && logits[at] > values[place - 1]; place--) indices[place] = indices[place - 1], values[place] = values[place - 1];
            indices[place] = at, values[place] = logits[at];
        }
    }
}

static TARGET float sum_exponentials(const float *logits, int count, float peak) {
    floats sums = {0};
    int at = 0;
    for (; at + LANES <= count; at += LANES) sums += exp_negative(load_floats(logits + at) - peak);
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    for (; at < count; at++) sum += expf(logits[at] - peak);
    return sum;
}

#define FLOAT_KERNELS(narrower) {LANES, narrower, stage, score, accumulate_values, exponentiate, delta_rule, select_largest, sum_exponentials}
