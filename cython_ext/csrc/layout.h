// The repacked weight layouts, and the quantised activations that they are multiplied with.
//
// Eight output rows form a group. A `quad` holds four consecutive bytes of each of them, so a
// 32-bit lane owns one output row and nothing is summed across lanes.
#pragma once
#include "ggml.h"

enum { GROUP = 8, MAX_TILE = 8 };

typedef uint8_t quad[GROUP * 4];

// `mins` pairs two sub-blocks of each row, ready for one multiply-add.
typedef struct { uint16_t d[GROUP], dmin[GROUP]; uint8_t scales[8][GROUP], mins[4][GROUP][2]; } k_scales;
typedef struct { k_scales k; quad low[32]; } packed_q4_k;
// Each pair of sub-blocks has two quads of `high`, one for the first half of both.
typedef struct { k_scales k; quad high[8], low[32]; } packed_q5_k;
// Sixteen weights in three quads: twelve in the low six bits, four more across the top two.
typedef struct { quad q[48]; int8_t scales[16][GROUP]; uint16_t d[GROUP], pad[8]; } packed_q6_k;
typedef struct { uint16_t d[GROUP]; quad low[4]; } packed_q4_0;
// Bit i of a row's byte b in `high` belongs to its weight 4i + b.
typedef struct { uint16_t d[GROUP]; quad high, low[4]; } packed_q5_0;
typedef struct { uint16_t d[GROUP]; int8_t q[16][GROUP][2]; } packed_q8_0;
// Float types: eight columns, each with its eight rows together.
typedef struct { uint16_t w[8][GROUP]; } packed_half;
typedef struct { float w[8][GROUP]; } packed_f32;

// A `bias` is minus the weights' zero point times the activations that one 16-bit lane sums.
// A sum that starts from it may wrap on the way, and still ends on the true value, which fits.
typedef struct { int8_t q[256]; int16_t bias6[16][2], sums[8]; float d, pad[3]; } act_k;
typedef struct { int8_t q[32]; int16_t bias4[2], bias5[2]; float d, pad; } act_32;
// AVX2 multiplies 8-bit weights as fast by 16 bits as by 8.
typedef struct { int16_t q[256]; float d, pad[7]; } act_wide;
typedef struct { float x[32]; } act_float;

typedef struct {
    int length;  // values in a block; the last block of a row may be short
    size_t size;
    void (*quantize)(const float *values, int count, void *block);
} act_format;

// One group times 1 to MAX_TILE activation rows of `columns` values, laid out block by block with
// the rows side by side. A row's result is the same bits whatever the other rows are.
typedef void tile_fn(const void *group, int64_t columns, const void *activations, int n, float (*out)[GROUP]);

typedef struct {
    int length;   // weights of one row in a block
    size_t size;  // of a packed block
    void (*pack)(const uint8_t *block, int row, void *packed);
    const act_format *activations;
    tile_fn *tile;
} weight_format;

// NULL for a type that has no kernel.
const weight_format *dg_weight_format(enum ggml_type type);

extern const act_format dg_act_k, dg_act_32, dg_act_wide, dg_act_float;

tile_fn dg_tile_q4_k, dg_tile_q5_k, dg_tile_q6_k, dg_tile_q4_0, dg_tile_q5_0, dg_tile_q8_0;
tile_fn dg_tile_f32, dg_tile_f16, dg_tile_bf16;
