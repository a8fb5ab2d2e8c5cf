// A record of kernels for each instruction set. The drivers call these and use no intrinsics.
#pragma once
#include "cell_block.h"
#include "codebooks.h"

enum { MAX_GROUP = 16, MAX_TILE = 8, STATE_ROWS = 16, CONV_WIDTH = 4, CONV_CHANNELS = 64 };

// Adds to `out` one group of weight rows times 1 to MAX_TILE activation rows of `columns` values, which are laid
// out block by block with the rows side by side. A row's result is the same bits whatever the
// other rows are.
typedef void tile_fn(const char *group, int64_t columns, const char *activations, int rows, float (*out)[MAX_GROUP]);

typedef struct {
    int length;  // values in a block; the last block of a row may be short
    size_t size;
    // `count` values of one row, into blocks that lie `stride` bytes apart.
    void (*quantize)(const float *values, int64_t count, char *blocks, size_t stride);
} act_format;

typedef struct weight_format {
    int length;   // weights of one row in a block
    size_t size;  // of a packed block, which holds that many of each row of a group
    void (*pack)(const uint8_t *block, int row, void *packed);
    const act_format *activations;
    tile_fn *tile;
    // Only for a type with a codebook. It expands a block to one of `panel`, once for many tiles.
    const codebook *book;
    void (*expand)(const char *block, void *panel);
    const struct weight_format *panel;
} weight_format;

// One token for STATE_ROWS rows of one head's recurrent state. `v` has a value for each row.
typedef struct {
    int size;
    const float *q, *k, *v;
    float decay, beta;
} delta_step;

typedef struct float_kernels {
    // The sizes of heads must be a multiple of `lanes`. Other multiples of 8 go to `narrower`.
    int lanes;
    const struct float_kernels *narrower;
    // Write the rows out as floats, one after another.
    void (*stage)(const cell_block *block, float *staged);
    // The first sweep, over keys of F16 or F32: scores[i][c] = q[i] . rows[c], scaled and masked.
    void (*score)(const cell_block *block, const float *q, float *scores, softmax *state);
    // The second, over the values: out[i] += exp(scores[i][c] - peak) * rows[c], in the order of c.
    void (*accumulate_values)(const cell_block *block, float *out, const float *scores, softmax *state);
    // `next` may be `state`.
    void (*delta_rule)(const delta_step *step, const float *state, float *next, float *out);
    // CONV_CHANNELS channels, each with a row of inputs and one of weights. A token's outputs lie `stride` after the
    // last's.
    void (*convolve)(const float *inputs, const float *weights, int64_t tokens, float *out, int64_t stride);
    // gate = silu(gate) * up, for a multiple of `lanes` values.
    void (*swiglu)(float *gate, const float *up, int64_t count);
    // The k largest, best first.
    void (*select_largest)(const float *logits, int count, int k, int32_t *indices, float *values);
    float (*sum_exponentials)(const float *logits, int count, float peak);
} float_kernels;

// The same sweeps over a cache of Q8_0, whose rows are first packed for all the queries.
typedef struct {
    // The queries are rounded to this, and laid out in tiles of MAX_TILE and a last shorter one.
    const act_format *queries;
    void (*pack_keys)(const cell_block *block, void *packed);
    void (*score)(const cell_block *block, const void *packed, const char *queries, float *scores, softmax *state);
    // NULL where the values go through `float_kernels`.
    void (*pack_values)(const cell_block *block, void *packed);
    void (*accumulate_values)(const cell_block *block, const void *packed, float *out, const float *scores,
                              softmax *state);
} byte_kernels;

typedef struct {
    const char *name;
    bool (*supported)(void);
    // The weight rows that are packed together: one for each 32-bit lane of a vector.
    int group;
    // By ggml type. NULL for a type that has no tile.
    const weight_format *const *formats;
    const float_kernels *floats;
    const byte_kernels *bytes;
} isa;

// The sets that this CPU runs, the fastest first, and then NULL.
const isa *dg_isa_at(int index);

static inline const weight_format *format_of(const isa *set, enum ggml_type type) {
    return (unsigned)type < GGML_TYPE_COUNT ? set->formats[type] : NULL;
}

// Put a value that beats the last of the k largest in its place among them.
static inline void insert_largest(int32_t index, float value, int k, int32_t *indices, float *values) {
    int place = k - 1;
    for (; place > 0 && value > values[place - 1]; place--)
        indices[place] = indices[place - 1], values[place] = values[place - 1];
    indices[place] = index, values[place] = value;
}
