// IQ2_XXS, IQ2_XS and IQ2_S. An entry is eight magnitudes, each one of three.
#pragma once
#include "../generic/panels.h"

// | d 2 | 8 x (four indices, and a word of signs and a scale) 64 |
static TARGET void parse_iq2_xxs(const uint8_t *block, coded_block *to) {
    to->d = short_at(block, 0);
    for (int s = 0; s < 8; s++) parse_signs_and_scale(word_at(block + 6, 2 * s), s, to);
    for (int i = 0; i < 32; i++) to->indices[i] = block[2 + i / 4 * 8 + i % 4];
}

// | d 2 | 32 x (an index of 9 bits, seven signs) 64 | the scales' nibbles 8 |
static TARGET void parse_iq2_xs(const uint8_t *block, coded_block *to) {
    to->d = short_at(block, 0);
    for (int i = 0; i < 32; i++) {
        to->indices[i] = short_at(block + 2, i) & 511;
        to->signs[i] = with_eighth_sign(short_at(block + 2, i) >> 9);
    }
    for (int s = 0; s < 16; s++) to->scales[s] = block[66 + s / 2] >> s % 2 * 4 & 15;
}

// | d 2 | indices' low bytes 32 | signs 32 | their top two bits 8 | the scales' nibbles 8 |
static TARGET void parse_iq2_s(const uint8_t *block, coded_block *to) {
    to->d = short_at(block, 0);
    for (int i = 0; i < 32; i++) to->indices[i] = (uint16_t)(block[2 + i] | (block[66 + i / 4] >> i % 4 * 2 & 3) << 8);
    memcpy(to->signs, block + 34, 32);
    for (int s = 0; s < 16; s++) to->scales[s] = block[74 + s / 2] >> s % 2 * 4 & 15;
}

DEFINE_CODED(iq2_xxs, GGML_TYPE_IQ2_XXS, 8, 8, true, 32, 0.125f, 8, 25, 43);
DEFINE_CODED(iq2_xs, GGML_TYPE_IQ2_XS, 8, 9, true, 16, 0.125f, 8, 25, 43);
DEFINE_CODED(iq2_s, GGML_TYPE_IQ2_S, 8, 10, true, 16, 0.125f, 8, 25, 43);
