// What attention's drivers hand to its kernels: a block of cells, and each query's softmax so far.
#pragma once
#include <math.h>

#include "ggml.h"

enum { MAX_CELLS = 64, MAX_QUERIES = 128, FETCH_BYTES = 256, HALF_MINUS_INF = 0xfc00 };

typedef struct {
    float scale, max_bias, softcap;
} attention_params;

// Queries against some rows of a K/V cache. `cells` is a multiple of 8, and `rows` goes on to one of 16.
typedef struct {
    int queries, cells, size;
    enum ggml_type type;
    const char *rows[MAX_CELLS];
    // That of its first cell, in the masks.
    int64_t column;
    attention_params params;
    // Pieces of FETCH_BYTES to prefetch meanwhile. All at once, they would stall the arithmetic.
    const char *const *ahead;
    int ahead_count;
} cell_block;

// A block's scores lie query after query, this far apart.
static inline int score_stride(const cell_block *block) { return GGML_PAD(block->cells, 16); }

// Weights add up in fixed point, since masked columns move the others from lane to lane.
#define WEIGHT_UNIT 0x1p30f

// One query's largest score and its sum of weights, each spread over the lanes of a vector.
typedef struct {
    _Alignas(64) float peaks[16];
    uint64_t sums[8];
    const uint16_t *mask;
    float sink;
} softmax;

static inline void begin_softmax(softmax *s, const uint16_t *mask, float sink) {
    *s = (softmax){.mask = mask, .sink = sink};
    for (int lane = 0; lane < 16; lane++) s->peaks[lane] = sink > -3e38f ? sink : -3e38f;
}

// Between the sweeps. It leaves the peak in the first lane.
static inline void find_peak(softmax *s) {
    for (int lane = 1; lane < 16; lane++) s->peaks[0] = s->peaks[lane] > s->peaks[0] ? s->peaks[lane] : s->peaks[0];
}

static inline float total_weight(const softmax *s) {
    uint64_t total = 0;
    for (int i = 0; i < 8; i++) total += s->sums[i];
    return (float)total / WEIGHT_UNIT + expf(s->sink - s->peaks[0]);
}
