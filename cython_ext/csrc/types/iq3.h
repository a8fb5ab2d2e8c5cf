// IQ3_XXS and IQ3_S. An entry is four magnitudes, each one of eight.
#pragma once
#include "../generic/panels.h"

// | d 2 | indices 64 | 8 x a word of signs and a scale 32 |
static TARGET void parse_iq3_xxs(const uint8_t *block, coded_block *to) {
    to->d = short_at(block, 0);
    for (int i = 0; i < 64; i++) to->indices[i] = block[2 + i];
    for (int s = 0; s < 8; s++) parse_signs_and_scale(word_at(block + 66, s), s, to);
}

// | d 2 | indices' low bytes 64 | their ninth bits 8 | signs 32 | a nibble of scale for each 32 weights 4 |
static TARGET void parse_iq3_s(const uint8_t *block, coded_block *to) {
    to->d = short_at(block, 0);
    for (int i = 0; i < 64; i++) to->indices[i] = (uint16_t)(block[2 + i] | (block[66 + i / 8] >> i % 8 & 1) << 8);
    memcpy(to->signs, block + 74, 32);
    for (int s = 0; s < 16; s++) to->scales[s] = block[106 + s / 4] >> s / 2 % 2 * 4 & 15;
}

DEFINE_CODED(iq3_xxs, GGML_TYPE_IQ3_XXS, 4, 8, true, 32, 0.5f, 2, 6, 10, 14, 18, 22, 26, 31);
DEFINE_CODED(iq3_s, GGML_TYPE_IQ3_S, 4, 9, true, 32, 1, 1, 3, 5, 7, 9, 11, 13, 15);
