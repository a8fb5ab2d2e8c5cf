// Q2_K. In the file:  | sixteen bytes of min << 4 + scale 16 | two-bit weights 64 | d 2 | dmin 2 |
// Each 32 bytes of weights hold 128: the first 32 in their lowest two bits, and so on.
#pragma once
#include "../generic/tiles.h"

typedef struct {
    uint16_t d[LANES], dmin[LANES];
    uint8_t scales[8][LANES][2];
    quad q[16];
} packed_q2_k;

INLINE void pack_two_bits(const uint8_t *bytes, int row, quad *to) {
    uint32_t weights[64];
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 8; i++) weights[8 * run + i] = word_at(bytes, run / 4 * 8 + i) >> run % 4 * 2;
    pack_plane(weights, 64, 0, 2, row, to);
}

static TARGET void pack_q2_k(const uint8_t *block, int row, void *packed) {
    packed_q2_k *to = packed;
    for (int i = 0; i < 8; i++) memcpy(to->scales[i][row], block + 2 * i, 2);
    pack_two_bits(block + 16, row, to->q);
    memcpy(&to->d[row], block + 80, 2);
    memcpy(&to->dmin[row], block + 82, 2);
}

INLINE ints q2_k_weights(const void *block, int part, int i) {
    return plane(((const packed_q2_k *)block)->q + 4 * part, 2, i, 0);
}

INLINE ints q2_k_scales(const void *block, int part, int s) {
    return load_byte_pairs(((const packed_q2_k *)block)->scales[2 * part + s / 2]) >> s % 2 * 16 & 15;
}

INLINE ints q2_k_mins(const void *block, int i) {
    return load_byte_pairs(((const packed_q2_k *)block)->scales[i]) >> 4 & 0x000f000f;
}

static const block_256 q2_k = {
    {.sub = 16, .largest = 3}, sizeof(packed_q2_k), leading_halves, q2_k_weights, q2_k_scales, q2_k_mins};
DEFINE_256(q2_k);
