// Q1_0. In the file:  | d 2 | a bit for each of 128 weights, set for +1 and clear for -1 16 |
#pragma once
#include "../generic/tiles.h"

typedef struct {
    uint16_t d[LANES];
    quad bits[4];
} packed_q1_0;

static TARGET void pack_q1_0(const uint8_t *block, int row, void *packed) {
    packed_q1_0 *to = packed;
    uint32_t weights[32];
    for (int i = 0; i < 32; i++) weights[i] = bits_to_bytes(block[2 + i / 2] >> i % 2 * 4);
    pack_plane(weights, 32, 0, 1, row, to->bits);
    memcpy(&to->d[row], block, 2);
}

INLINE ints q1_0_weights(const void *block, int i) { return plane(((const packed_q1_0 *)block)->bits, 1, i, 1); }

static const block_32 q1_0 = {
    {.sub = 32, .zero = 1, .largest = 1}, sizeof(packed_q1_0), 128, leading_d, q1_0_weights, NULL};
DEFINE_32(q1_0, 128);
