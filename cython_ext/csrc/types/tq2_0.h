// TQ2_0. In the file:  | as Q2_K's weights, stored 1 too high 64 | d 2 |
#pragma once
#include "q2_k.h"

typedef struct {
    uint16_t d[LANES];
    quad q[16];
} packed_tq2_0;

static TARGET void pack_tq2_0(const uint8_t *block, int row, void *packed) {
    packed_tq2_0 *to = packed;
    pack_two_bits(block, row, to->q);
    memcpy(&to->d[row], block + 64, 2);
}

INLINE ints tq2_0_weights(const void *block, int part, int i) {
    return plane(((const packed_tq2_0 *)block)->q + 4 * part, 2, i, 0);
}

INLINE ints unit_scales(const void *block, int part, int s) { return broadcast_i32(1); }

static const block_256 tq2_0 = {
    {.sub = 32, .zero = 1, .largest = 2}, sizeof(packed_tq2_0), leading_halves, tq2_0_weights, unit_scales, NULL};
DEFINE_256(tq2_0);
