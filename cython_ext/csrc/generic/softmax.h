// What attention's loops share: the two halves of a softmax, and prefetching between products.
#pragma once
#include <math.h>

#include "vectors.h"

typedef uint64_t longs __attribute__((vector_size(4 * LANES)));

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

// Scale and mask the block's products, and note each query's largest.
static __attribute__((noinline)) TARGET void mask_scores(const cell_block *block, float *scores, softmax *queries) {
    const attention_params params = block->params;
    const int cells = block->cells, stride = score_stride(block), count = block->queries;
    const int64_t column = block->column;
    for (int i = 0; params.softcap != 0 && i < count; i++)
        for (float *x = scores + i * stride; x < scores + i * stride + cells; x++)
            *x = params.softcap * tanhf(*x * params.scale / params.softcap);
    const floats scale = broadcast_f32(params.softcap != 0 ? 1 : params.scale);
    for (int i = 0; i < count; i++, scores += stride) {
        const uint16_t *mask = queries[i].mask + column;
        __builtin_prefetch(mask + MAX_CELLS + 32);
        floats peaks = load_floats(queries[i].peaks);
        for (int c = 0; c < cells; c += LANES) {
            const floats x = c + LANES <= cells ? multiply_add(load_floats(scores + c), scale, load_halves(mask + c))
                                                : last_eight(scores + c, scale, mask + c);
            store_floats(scores + c, x);
            peaks = maximum(peaks, x);
        }
        store_floats(queries[i].peaks, peaks);
    }
}

// Turn the block's scores into unnormalised weights, and add those up.
static __attribute__((noinline)) TARGET void weigh(const cell_block *block, const float *scores, softmax *queries,
                                                   float (*weights)[MAX_CELLS]) {
    const int cells = block->cells, stride = score_stride(block), count = block->queries;
    for (int i = 0; i < count; i++, scores += stride) {
        const float peak = queries[i].peaks[0];
        longs sums = (longs)load_ints(queries[i].sums);
        for (int c = 0; c < cells; c += LANES) {
            const floats own = exp_negative(load_floats(scores + c) - peak);
            store_floats(weights[i] + c, own);
            const longs fixed = (longs) __builtin_convertvector(
                multiply_add(own, broadcast_f32(WEIGHT_UNIT), broadcast_f32(0.5f)), ints);
            sums += (fixed >> 32) + (fixed & UINT32_MAX);
        }
        store_floats(queries[i].sums, (floats)sums);
    }
}
