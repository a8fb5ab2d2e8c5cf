// IQ4_XS. In the file:  | d 2 | the scales' top two bits 2 | their nibbles 4 | 8 x IQ4_NL's nibbles 128 |
// Scales are stored 32 too high.
#pragma once
#include "iq4_nl.h"

typedef struct {
    uint16_t d[LANES], pad[LANES];
    int8_t scales[8][LANES];
    quad low[32];
} packed_iq4_xs;

static TARGET void pack_iq4_xs(const uint8_t *block, int row, void *packed) {
    packed_iq4_xs *to = packed;
    memcpy(&to->d[row], block, 2);
    for (int s = 0; s < 8; s++)
        to->scales[s][row] =
            (int8_t)(((block[4 + s / 2] >> s % 2 * 4 & 15) | (block[2 + s / 4] >> s % 4 * 2 & 3) << 4) - 32);
    interleave(block + 8, 32, row, to->low);
}

INLINE ints iq4_xs_weights(const void *block, int part, int i) {
    return look_up(iq4_values, nibbles(((const packed_iq4_xs *)block)->low + 8 * part + i / 8 * 4, i % 8));
}

INLINE ints iq4_xs_scales(const void *block, int part, int s) {
    return load_bytes(((const packed_iq4_xs *)block)->scales[2 * part + s]);
}

static const block_256 iq4_xs = {{.sub = 32, .zero = BYTE_ZERO, .largest = 127},
                                 sizeof(packed_iq4_xs),
                                 leading_halves,
                                 iq4_xs_weights,
                                 iq4_xs_scales,
                                 NULL};
DEFINE_256(iq4_xs);
