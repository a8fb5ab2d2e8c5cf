// Q6_K. In the file:  | nibbles 128 | top two bits 64 | sixteen signed scales 16 | d 2 |
// Packed, a sub-block's four words take three quads, so most need only a mask:
//
//     | word 3, bits 0-1 : word 0 | word 3, bits 2-3 : word 1 | word 3, bits 4-5 : word 2 |
#pragma once
#include "../generic/tiles.h"

typedef struct {
    uint16_t d[LANES], pad[LANES];
    int8_t scales[16][LANES];
    quad q[48];
} packed_q6_k;

static TARGET void pack_q6_k(const uint8_t *block, int row, void *packed) {
    packed_q6_k *to = packed;
    UNROLLED (int s = 0; s < 16; s++) {
        const int half = s / 8, part = s / 2 % 4, first = s % 2 * 4;
        uint32_t w[4];
        for (int i = 0; i < 4; i++) {
            const uint32_t low = word_at(block, 16 * half + part % 2 * 8 + first + i) >> part / 2 * 4;
            const uint32_t high = word_at(block + 128, 8 * half + first + i) >> 2 * part;
            w[i] = (low & 15 * EACH_BYTE) | (high & 3 * EACH_BYTE) << 4;
        }
        for (int i = 0; i < 3; i++) w[i] |= (w[3] >> 2 * i & 3 * EACH_BYTE) << 6;
        interleave(w, 3, row, to->q + 3 * s);
        to->scales[s][row] = (int8_t)block[192 + s];
    }
    memcpy(&to->d[row], block + 208, 2);
}

INLINE ints q6_k_weights(const void *block, int part, int i) {
    const quad *q = ((const packed_q6_k *)block)->q + 12 * part + i / 4 * 3;
    return i % 4 < 3 ? field(q[i % 4], 0, 6, 0) : field(q[0], 6, 2, 0) | field(q[1], 6, 2, 2) | field(q[2], 6, 2, 4);
}

INLINE ints q6_k_scales(const void *block, int part, int s) {
    return load_bytes(((const packed_q6_k *)block)->scales[4 * part + s]);
}

static const block_256 q6_k = {
    {.sub = 16, .zero = 32, .largest = 32}, sizeof(packed_q6_k), leading_halves, q6_k_weights, q6_k_scales, NULL};
DEFINE_256(q6_k);
