// F32, F16, BF16 and F8_E4M3. A block is eight columns, each with its rows together.
#pragma once
#include "../generic/tiles.h"

static TARGET void pack_f32(const uint8_t *block, int row, void *packed) {
    for (int i = 0; i < 8; i++) memcpy((float *)packed + i * LANES + row, block + 4 * i, 4);
}

static TARGET void pack_16_bits(const uint8_t *block, int row, void *packed) {
    for (int i = 0; i < 8; i++) memcpy((uint16_t *)packed + i * LANES + row, block + 2 * i, 2);
}

static TARGET void pack_8_bits(const uint8_t *block, int row, void *packed) {
    for (int i = 0; i < 8; i++) ((uint8_t *)packed)[i * LANES + row] = block[i];
}

static void copy_floats(const float *values, int64_t count, char *blocks, size_t stride) {
    for (; count > 0; count -= 32, values += 32, blocks += stride)
        memcpy(blocks, values, (count < 32 ? count : 32) * sizeof(float));
}

INLINE floats load_bf16(const void *column) { return (floats)((words)load_shorts(column) << 16); }

INLINE floats load_f8(const void *column) {
    const ints bytes = load_bytes(column);
    return (floats)(((ints)negative_e4m3(bytes) & INT32_MAX) | (bytes & INT32_MIN));
}

static const float_column f32 = {4 * LANES, load_floats}, f16 = {2 * LANES, leading_halves},
                          bf16 = {2 * LANES, load_bf16}, f8 = {LANES, load_f8};
static const act_format float_activations = {32, 32 * sizeof(float), copy_floats};

#define DEFINE_FLOAT(name, bytes, pack)               \
    DEFINE_TILE(name, tile_float, 32 * sizeof(float)) \
    static const weight_format format_##name = {8, 8 * bytes * LANES, pack, &float_activations, tile_##name}

DEFINE_FLOAT(f32, 4, pack_f32);
DEFINE_FLOAT(f16, 2, pack_16_bits);
DEFINE_FLOAT(bf16, 2, pack_16_bits);
DEFINE_FLOAT(f8, 1, pack_8_bits);
