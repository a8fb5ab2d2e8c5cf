// Q3_K. In the file:  | third bits 32 | as Q2_K's weights 64 | sixteen scales of 6 bits 12 | d 2 |
// Bit s of byte i of the third bits belongs to weight 32s + i. Scales are stored 32 too high.
#pragma once
#include "q2_k.h"

typedef struct {
    uint16_t d[LANES], pad[LANES];
    int8_t scales[16][LANES];
    quad low[16], high[8];
} packed_q3_k;

static TARGET void pack_q3_k(const uint8_t *block, int row, void *packed) {
    packed_q3_k *to = packed;
    uint32_t high[64];
    for (int s = 0; s < 8; s++)
        for (int i = 0; i < 8; i++) high[8 * s + i] = word_at(block, i) >> s;
    pack_plane(high, 64, 0, 1, row, to->high);
    pack_two_bits(block + 32, row, to->low);
    const uint8_t *bits = block + 96;
    for (int s = 0; s < 16; s++)
        to->scales[s][row] = (int8_t)(((bits[s % 8] >> s / 8 * 4 & 15) | (bits[8 + s % 4] >> s / 4 * 2 & 3) << 4) - 32);
    memcpy(&to->d[row], block + 108, 2);
}

INLINE ints q3_k_weights(const void *block, int part, int i) {
    const packed_q3_k *from = block;
    return plane(from->low + 4 * part, 2, i, 0) | plane(from->high + 2 * part, 1, i, 2);
}

INLINE ints q3_k_scales(const void *block, int part, int s) {
    return load_bytes(((const packed_q3_k *)block)->scales[4 * part + s]);
}

static const block_256 q3_k = {
    {.sub = 16, .zero = 4, .largest = 4}, sizeof(packed_q3_k), leading_halves, q3_k_weights, q3_k_scales, NULL};
DEFINE_256(q3_k);
