// Scores against a Q8_0 cache, in integers. Keys are packed as a group of Q8_0 weights would be, so
// a lane owns a cell, and the queries are rounded as that type's activations are.
#pragma once
#include "../types/q8_0.h"
#include "softmax.h"

static TARGET void pack_keys(const cell_block *block, void *packed) {
    packed_q8_0 *to = packed;
    const int cells = block->cells, bytes = block->size / 32 * 34;
    for (int first = 0; first < cells; first += LANES)
        for (int at = 0; at < bytes; at += 34, to++) {
            const char *const *rows = block->rows + first;
            UNROLLED (int lane = 0; lane < LANES; lane++) memcpy(&to->d[lane], rows[lane] + at, 2);
            UNROLLED (int half = 0; half < 2; half++) {
                ints quads[4];
                load_quads(rows, at + 2 + 16 * half, quads);
                UNROLLED (int i = 0; i < 4; i++)
                    store_floats(to->q[4 * half + i], (floats)(quads[i] ^ (int32_t)(Q8_ZERO * EACH_BYTE)));
            }
        }
}

// `n` queries from a tile of `rows`.
INLINE void score_tile(int n, int rows, const cell_block *block, const packed_q8_0 *keys, const char *queries,
                       float *scores, fetcher *f) {
    block_32 type = q8_0;
    type.cached = true;
    const int cells = block->cells, blocks = block->size / 32, stride = score_stride(block);
    for (int first = 0; first < cells; first += LANES) {
        floats sums[MAX_TILE];
        EACH_ROW (r) sums[r] = (floats){0};
        for (int b = 0; b < blocks; b++, keys++) {
            begin_part(f);
            tile_32(type, (const char *)keys, 32, queries + b * rows * ACT_SIZE(32, NARROW_SUMS), rows, n, sums);
        }
        EACH_ROW (r) store_floats(scores + r * stride + first, sums[r]);
    }
}

static TARGET void score_packed_keys(const cell_block *block, const void *keys, const char *queries, float *scores,
                                     softmax *state) {
    const int tiles = (block->queries + MAX_TILE - 1) / MAX_TILE, blocks = block->size / 32;
    fetcher f = fetch_over(block, tiles * ((block->cells + LANES - 1) / LANES) * blocks);
    for (int first = 0; first < block->queries; first += MAX_TILE) {
        const int rows = block->queries - first < MAX_TILE ? block->queries - first : MAX_TILE;
        for (int r = 0, n; r < rows; r += n) {
            const char *own = queries + (first * blocks + r) * ACT_SIZE(32, NARROW_SUMS);
            float *out = scores + (first + r) * score_stride(block);
            if (rows == MAX_TILE) score_tile(n = MAX_TILE, MAX_TILE, block, keys, own, out, &f);
            else if (rows - r >= 4) score_tile(n = 4, rows, block, keys, own, out, &f);
            else if (rows - r >= 2) score_tile(n = 2, rows, block, keys, own, out, &f);
            else score_tile(n = 1, rows, block, keys, own, out, &f);
        }
    }
    begin_part(&f);
    mask_scores(block, scores, state);
}

static const byte_kernels byte_keys = {&activations_q8_0, pack_keys, score_packed_keys};
