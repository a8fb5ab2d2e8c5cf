// The inner loops of attention, in floats.
#pragma once
#include "softmax.h"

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
    for (int c = 0; c < block->cells; c += 4) {
        const char *keys[4] = {block->rows[c], block->rows[c + 1], block->rows[c + 2], block->rows[c + 3]};
        floats sums[AT_ONCE][4];
        UNROLLED (int i = 0; i < 4 * n; i++) sums[i / 4][i % 4] = (floats){0};
        begin_part(f);
        size_t d = 0;
        for (; d + 2 * LANES <= size; d += 2 * LANES) {
            fetch_one(f);
            score_part(n, 2, d, type, keys, q, size, sums);
        }
        if (d < size) score_part(n, 1, d, type, keys, q, size, sums);
        UNROLLED (int i = 0; i < n; i++) store_four_sums(scores + i * stride + c, sums[i]);
    }
}

INLINE void score_as(enum ggml_type type, const cell_block *block, const float *q, float *scores) {
    const size_t stride = score_stride(block);
    fetcher f = fetch_over(block, query_groups(block) * block->cells / 4);
    BY_QUERIES(block->queries, score_some, type, block, q + i * block->size, scores + i * stride, stride, &f)
    begin_part(&f);
}

static TARGET void score(const cell_block *block, const float *q, float *scores, softmax *state) {
    if (block->type == GGML_TYPE_F16) score_as(GGML_TYPE_F16, block, q, scores);
    else score_as(GGML_TYPE_F32, block, q, scores);
    mask_scores(block, scores, state);
}

// Into `vectors` vectors, from `d` on, of each of `n` queries' outputs.
INLINE void accumulate_part(int n, int vectors, size_t d, enum ggml_type type, const cell_block *block, float *out,
                            float weights[][MAX_CELLS], fetcher *f) {
    const size_t size = block->size;
    floats sums[AT_ONCE][8];
    UNROLLED (int i = 0; i < n; i++)
        UNROLLED (int j = 0; j < vectors; j++) sums[i][j] = load_floats(out + i * size + d + LANES * j);
    for (int part = 0; part < vectors; part += 4) begin_part(f);
    for (size_t first = 0, cells = block->cells; first < cells; first += 2) {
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

INLINE void accumulate_some(int n, enum ggml_type type, const cell_block *block, float *out, float weights[][MAX_CELLS],
                            fetcher *f) {
    const size_t size = block->size;
    size_t d = 0;
    // One query needs more sums under way to hide their latency.
    if (n == 1)
        for (; d + 8 * LANES <= size; d += 8 * LANES) accumulate_part(n, 8, d, type, block, out, weights, f);
    if (run_of(type) <= 4)
        for (; d + 4 * LANES <= size; d += 4 * LANES) accumulate_part(n, 4, d, type, block, out, weights, f);
    for (; d < size; d += run_of(type) * LANES) accumulate_part(n, run_of(type), d, type, block, out, weights, f);
}

INLINE void accumulate_as(enum ggml_type type, const cell_block *block, float *out, float weights[][MAX_CELLS]) {
    fetcher f = fetch_over(block, query_groups(block) * ((block->size + 4 * LANES - 1) / (4 * LANES)));
    BY_QUERIES(block->queries, accumulate_some, type, block, out + i * block->size, weights + i, &f)
    begin_part(&f);
}

static TARGET void accumulate_values(const cell_block *block, float *out, const float *scores, softmax *state) {
    _Alignas(64) float weights[MAX_QUERIES][MAX_CELLS];
    weigh(block, scores, state, weights);
    BY_TYPE(block, accumulate_as, out, weights);
}
