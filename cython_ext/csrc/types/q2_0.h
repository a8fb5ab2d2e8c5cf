// Q2_0. In the file:  | d 2 | 64 weights of two bits, stored 1 too high 16 |
#pragma once
#include "../generic/tiles.h"

typedef struct {
    uint16_t d[LANES];
    quad q[4];
} packed_q2_0;

static TARGET void pack_q2_0(const uint8_t *block, int row, void *packed) {
    packed_q2_0 *to = packed;
    uint32_t weights[16];
    for (int i = 0; i < 16; i++) {
        const uint32_t four = block[2 + i];
        weights[i] = four | four << 6 | four << 12 | four << 18;
    }
    pack_plane(weights, 16, 0, 2, row, to->q);
    memcpy(&to->d[row], block, 2);
}

INLINE ints q2_0_weights(const void *block, int i) { return plane(((const packed_q2_0 *)block)->q, 2, i, 0); }

static const block_32 q2_0 = {
    {.sub = 32, .zero = 1, .largest = 2}, sizeof(packed_q2_0), 64, leading_d, q2_0_weights, NULL};
DEFINE_32(q2_0, 64);
