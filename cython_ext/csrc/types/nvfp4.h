// NVFP4. In the file:  | four scales, as floats of 8 bits 4 | 4 x MXFP4's nibbles 32 |
// The low halves of a sub-block's eight bytes are its first 8 weights, and the high halves the others.
#pragma once
#include "mxfp4.h"

typedef struct {
    uint8_t scales[4][LANES];
    quad low[8];
} packed_nvfp4;

static TARGET void pack_nvfp4(const uint8_t *block, int row, void *packed) {
    packed_nvfp4 *to = packed;
    // ggml reads the code for NaN as 0.
    for (int s = 0; s < 4; s++) to->scales[s][row] = block[s] == 0x7f ? 0 : block[s];
    interleave(block + 4, 8, row, to->low);
}

INLINE ints nvfp4_weights(const void *block, int i) {
    return look_up(fp4_doubled, field(((const packed_nvfp4 *)block)->low[i / 4 * 2 + i % 2], i / 2 % 2 * 4, 4, 0));
}

INLINE floats nvfp4_d(const void *block, int s) {
    return -0.5f * negative_e4m3(load_bytes(((const packed_nvfp4 *)block)->scales[s]));
}

static const block_32 nvfp4 = {
    {.sub = 16, .zero = FP4_ZERO, .largest = 12}, sizeof(packed_nvfp4), 64, nvfp4_d, nvfp4_weights, NULL};
DEFINE_32(nvfp4, 64);
