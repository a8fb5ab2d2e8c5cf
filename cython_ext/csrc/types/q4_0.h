// Q4_0. In the file:  | d 2 | nibbles 16 |
// The low halves of the bytes are the first 16 weights, and the high halves the others.
#pragma once
#include "../generic/tiles.h"

typedef struct {
    uint16_t d[LANES];
    quad low[4];
} packed_q4_0;

static TARGET void pack_q4_0(const uint8_t *block, int row, void *packed) {
    packed_q4_0 *to = packed;
    memcpy(&to->d[row], block, 2);
    interleave(block + 2, 4, row, to->low);
}

INLINE ints nibbles(const quad *low, int i) { return field(low[i % 4], i / 4 * 4, 4, 0); }

INLINE ints q4_0_weights(const void *block, int i) { return nibbles(((const packed_q4_0 *)block)->low, i); }

static const block_32 q4_0 = {
    {.sub = 32, .zero = 8, .largest = 8}, sizeof(packed_q4_0), 32, leading_d, q4_0_weights, NULL};
DEFINE_32(q4_0, 32);
