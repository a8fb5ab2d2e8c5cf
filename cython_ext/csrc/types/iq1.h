// IQ1_S and IQ1_M. An entry is eight weights of -1, 0 or 1, all shifted by an eighth up or down.
// Here the shift counts as the twelfth bit of the index.
#pragma once
#include "../generic/panels.h"

// | d 2 | indices' low bytes 32 | for each 32 weights: 4 x 3 high bits, a scale of 3, the shift 16 |
static TARGET void parse_iq1_s(const uint8_t *block, coded_block *to) {
    to->d = short_at(block, 0);
    for (int i = 0; i < 32; i++) {
        const int bits = short_at(block + 34, i / 4);
        to->indices[i] = (uint16_t)(block[2 + i] | (bits >> i % 4 * 3 & 7) << 8 | bits >> 15 << 11);
        to->scales[i / 2] = bits >> 12 & 7;
    }
}

// | indices' low bytes 32 | their high nibbles 16 | 4 x (4 scales of 3 bits, a nibble of d) 8 |
static TARGET void parse_iq1_m(const uint8_t *block, coded_block *to) {
    to->d = 0;
    for (int i = 0; i < 4; i++) to->d |= short_at(block + 48, i) >> 12 << 4 * i;
    for (int s = 0; s < 16; s++) to->scales[s] = short_at(block + 48, s / 4) >> s % 4 * 3 & 7;
    for (int i = 0; i < 32; i++) to->indices[i] = (uint16_t)(block[i] | (block[32 + i / 2] >> i % 2 * 4 & 15) << 8);
}

DEFINE_CODED(iq1_s, GGML_TYPE_IQ1_S, 8, 12, false, 32, 0.125f, -9, -7, -1, 1, 7, 9);
DEFINE_CODED(iq1_m, GGML_TYPE_IQ1_M, 8, 12, false, 16, 0.125f, -9, -7, -1, 1, 7, 9);
