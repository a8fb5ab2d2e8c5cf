// Q5_K. In the file:  | as Q4_K's scales 16 | fifth bits 32 | as Q4_K's nibbles 128 |
// Bit s of byte i of the fifth bits belongs to weight i of sub-block s.
#pragma once
#include "q4_k.h"

typedef struct {
    packed_q4_k four;
    quad high[8];
} packed_q5_k;

static TARGET void pack_q5_k(const uint8_t *block, int row, void *packed) {
    packed_q5_k *to = packed;
    pack_k_scales(block, row, &to->four.k);
    interleave(block + 48, 32, row, to->four.low);
    uint32_t high[64];
    for (int s = 0; s < 8; s++)
        for (int i = 0; i < 8; i++) high[8 * s + i] = word_at(block + 16, i) >> s;
    pack_plane(high, 64, 0, 1, row, to->high);
}

INLINE ints q5_k_weights(const void *block, int part, int i) {
    return q4_k_weights(block, part, i) | plane(((const packed_q5_k *)block)->high + 2 * part, 1, i, 4);
}

static const block_256 q5_k = {
    {.sub = 32, .largest = 31}, sizeof(packed_q5_k), leading_halves, q5_k_weights, q4_k_scales, q4_k_mins};
DEFINE_256(q5_k);
