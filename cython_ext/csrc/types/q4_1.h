// Q4_1. In the file:  | d 2 | offset 2 | as Q4_0's nibbles 16 |
#pragma once
#include "q4_0.h"

typedef struct {
    uint16_t d[LANES], offset[LANES];
    quad low[4];
} packed_q4_1;

static TARGET void pack_q4_1(const uint8_t *block, int row, void *packed) {
    packed_q4_1 *to = packed;
    memcpy(&to->d[row], block, 2);
    memcpy(&to->offset[row], block + 2, 2);
    interleave(block + 4, 4, row, to->low);
}

INLINE ints q4_1_weights(const void *block, int i) { return nibbles(((const packed_q4_1 *)block)->low, i); }

INLINE floats q4_1_offset(const void *block) { return load_halves(((const packed_q4_1 *)block)->offset); }

static const block_32 q4_1 = {
    {.sub = 32, .largest = 15}, sizeof(packed_q4_1), 32, leading_d, q4_1_weights, q4_1_offset};
DEFINE_32(q4_1, 32);
