// Q5_0. In the file:  | d 2 | fifth bits, weight 0's lowest 4 | as Q4_0's nibbles 16 |
#pragma once
#include "q4_0.h"

typedef struct {
    packed_q4_0 four;
    quad high;
} packed_q5_0;

// Into a plane: bit i of byte b belongs to weight 4i + b.
INLINE void pack_fifth_bits(const uint8_t *bytes, int row, quad to) {
    for (int b = 0; b < 4; b++) {
        uint32_t bits = word_at(bytes, 0) >> b & 0x11111111;
        bits = (bits | bits >> 3) & 0x03030303;
        bits = (bits | bits >> 6) & 0x000f000f;
        to[4 * row + b] = (uint8_t)(bits | bits >> 12);
    }
}

static TARGET void pack_q5_0(const uint8_t *block, int row, void *packed) {
    packed_q5_0 *to = packed;
    memcpy(&to->four.d[row], block, 2);
    pack_fifth_bits(block + 2, row, to->high);
    interleave(block + 6, 4, row, to->four.low);
}

INLINE ints q5_0_weights(const void *block, int i) {
    return q4_0_weights(block, i) | plane(&((const packed_q5_0 *)block)->high, 1, i, 4);
}

static const block_32 q5_0 = {
    {.sub = 32, .zero = 16, .largest = 16}, sizeof(packed_q5_0), 32, leading_d, q5_0_weights, NULL};
DEFINE_32(q5_0, 32);
