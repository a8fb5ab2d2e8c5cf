// Q8_0. In the file:  | d 2 | signed weights 32 |
#pragma once
#include "../generic/tiles.h"

// Its error is so small that coarser activations would show. So narrow sums get wide ones instead.
enum { Q8_ZERO = NARROW_SUMS ? 0 : BYTE_ZERO };

typedef struct {
    uint16_t d[LANES];
    quad q[8];
} packed_q8_0;

static TARGET void pack_q8_0(const uint8_t *block, int row, void *packed) {
    packed_q8_0 *to = packed;
    memcpy(&to->d[row], block, 2);
    uint32_t weights[8];
    for (int i = 0; i < 8; i++) weights[i] = word_at(block + 2, i) ^ Q8_ZERO * EACH_BYTE;
    interleave(weights, 8, row, to->q);
}

INLINE ints q8_0_weights(const void *block, int i) { return load_ints(((const packed_q8_0 *)block)->q[i]); }

static const block_32 q8_0 = {{.sub = 32, .zero = Q8_ZERO, .largest = 128, .wide = NARROW_SUMS},
                              sizeof(packed_q8_0),
                              32,
                              leading_d,
                              q8_0_weights,
                              NULL};
DEFINE_QUANTISED(q8_0, 32, 32, NARROW_SUMS);
