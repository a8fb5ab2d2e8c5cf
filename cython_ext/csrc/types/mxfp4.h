// MXFP4. In the file:  | exponent, 127 for 1 1 | as Q4_0's nibbles 16 |
// A nibble is a float with a sign, two bits of exponent and one of fraction. Doubled, all are whole.
#pragma once
#include "q4_0.h"

enum { FP4_ZERO = 12 };
static const int8_t fp4_doubled[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

typedef struct {
    quad low[4];
    uint8_t exponent[LANES];
} packed_mxfp4;

static TARGET void pack_mxfp4(const uint8_t *block, int row, void *packed) {
    packed_mxfp4 *to = packed;
    to->exponent[row] = block[0];
    interleave(block + 1, 4, row, to->low);
}

INLINE ints mxfp4_weights(const void *block, int i) {
    return look_up(fp4_doubled, nibbles(((const packed_mxfp4 *)block)->low, i));
}

// Half the block's scale. The two smallest would be subnormal, and count as 0.
INLINE floats mxfp4_d(const void *block, int s) {
    const ints exponent = load_bytes(((const packed_mxfp4 *)block)->exponent) & 255;
    return (floats)((words)(exponent + (exponent > 0)) << 23);
}

static const block_32 mxfp4 = {
    {.sub = 32, .zero = FP4_ZERO, .largest = 12}, sizeof(packed_mxfp4), 32, mxfp4_d, mxfp4_weights, NULL};
DEFINE_32(mxfp4, 32);
