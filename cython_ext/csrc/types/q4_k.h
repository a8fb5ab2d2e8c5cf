// Q4_K. In the file:  | d 2 | dmin 2 | eight scales and mins of 6 bits 12 | nibbles 128 |
// Each 32 bytes of nibbles hold one sub-block in their low halves, and the next in their high ones.
#pragma once
#include "../generic/tiles.h"

typedef struct {
    uint16_t d[LANES], dmin[LANES];
    uint8_t scales[8][LANES], mins[4][LANES][2];
} k_scales;

typedef struct {
    k_scales k;
    quad low[32];
} packed_q4_k;

INLINE void pack_k_scales(const uint8_t *block, int row, k_scales *to) {
    memcpy(&to->d[row], block, 2);
    memcpy(&to->dmin[row], block + 2, 2);
    const uint8_t *bits = block + 4;
    for (int s = 0; s < 4; s++) {
        to->scales[s][row] = bits[s] & 63;
        to->scales[s + 4][row] = (bits[s + 8] & 15) | (bits[s] >> 6) << 4;
        to->mins[s / 2][row][s % 2] = bits[s + 4] & 63;
        to->mins[s / 2 + 2][row][s % 2] = bits[s + 8] >> 4 | (bits[s + 4] >> 6) << 4;
    }
}

static TARGET void pack_q4_k(const uint8_t *block, int row, void *packed) {
    packed_q4_k *to = packed;
    pack_k_scales(block, row, &to->k);
    interleave(block + 16, 32, row, to->low);
}

INLINE ints q4_k_weights(const void *block, int part, int i) {
    return field(((const packed_q4_k *)block)->low[8 * part + i % 8], i / 8 * 4, 4, 0);
}

INLINE ints q4_k_scales(const void *block, int part, int s) {
    return load_bytes(((const k_scales *)block)->scales[2 * part + s]);
}

INLINE ints q4_k_mins(const void *block, int i) { return load_byte_pairs(((const k_scales *)block)->mins[i]); }

static const block_256 q4_k = {
    {.sub = 32, .largest = 15}, sizeof(packed_q4_k), leading_halves, q4_k_weights, q4_k_scales, q4_k_mins};
DEFINE_256(q4_k);
