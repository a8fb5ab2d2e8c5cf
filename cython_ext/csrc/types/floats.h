// F32, F16 and BF16. A block is eight columns, each with its rows together.
#pragma once
#include "../generic/tiles.h"

static TARGET void pack_f32(const uint8_t *block, int row, void *packed) {
    for (int i = 0; i < 8; i++) memcpy((float *)packed + i * LANES + row, block + 4 * i, 4);
}

static TARGET void pack_16_bits(const uint8_t *block, int row, void *packed) {
    for (int i = 0; i < 8; i++) memcpy((uint16_t *)packed + i * LANES + row, block + 2 * i, 2);
}

static void copy_floats(const float *values, int64_t count, char *blocks, size_t stride) {
    for (; count > 0; count -= 32, values += 32, blocks += stride) memcpy(blocks, values, (count < 32 ? count : 32) * sizeof(float));
}

INLINE floats load_bf16(const void *column) { return (floats)((words)load_shorts(column) << 16); }

static const float_column f32 = {4 * LANES, load_floats}, f16 = {2 * LANES, leading_halves}, bf16 = {2 * LANES, load_bf16};

#define DEFINE_FLOAT(name, bytes, pack)                  \
    DEFINE_TILE(name, tile_float, 32 * sizeof(float))    \
    static const weight_format format_##name = {8, 8 * bytes * LANES, pack, {32, 32 * sizeof(float), copy_floats}, tile_##name}

DEFINE_FLOAT(f32, 4, pack_f32);
DEFINE_FLOAT(f16, 2, pack_16_bits);
DEFINE_FLOAT(bf16, 2, pack_16_bits);
