// Q5_1. In the file:  | d 2 | offset 2 | as Q5_0's fifth bits 4 | as Q4_0's nibbles 16 |
// It is multiplied with a zero point of 16, so that narrow sums fit. The offset makes up for that.
#pragma once
#include "q4_1.h"
#include "q5_0.h"

typedef struct {
    packed_q4_1 four;
    quad high;
} packed_q5_1;

static TARGET void pack_q5_1(const uint8_t *block, int row, void *packed) {
    packed_q5_1 *to = packed;
    memcpy(&to->four.d[row], block, 2);
    memcpy(&to->four.offset[row], block + 2, 2);
    pack_fifth_bits(block + 4, row, to->high);
    interleave(block + 8, 4, row, to->four.low);
}

INLINE ints q5_1_weights(const void *block, int i) {
    return q4_1_weights(block, i) | plane(&((const packed_q5_1 *)block)->high, 1, i, 4);
}

INLINE floats q5_1_offset(const void *block) {
    return multiply_add(load_halves(block), broadcast_f32(16), q4_1_offset(block));
}

static const block_32 q5_1 = {
    {.sub = 32, .zero = 16, .largest = 16}, sizeof(packed_q5_1), 32, leading_d, q5_1_weights, q5_1_offset};
DEFINE_32(q5_1, 32);
