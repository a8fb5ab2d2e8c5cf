// Holds every instruction set that this CPU runs against the portable reference. It needs neither
// Python nor ggml's libraries, so it also runs under an emulator.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "isa.h"

extern const isa dg_generic;
// Any codes will do.
uint32_t dg_codes[GGML_TYPE_COUNT][1 << 12];

enum { COLUMNS = 512, CELLS = 24, SIZE = 96, ROW_BYTES = 4 * COLUMNS };

static int failures;

static float uniform(void) { return 2.f * rand() / RAND_MAX - 1; }

static void expect_close(const isa *set, const char *what, int detail, const float *actual, const float *expected,
                         int count) {
    float peak = 0;
    for (int i = 0; i < count; i++) peak = fmaxf(peak, fabsf(expected[i]));
    for (int i = 0; i < count; i++) {
        if (fabsf(actual[i] - expected[i]) <= 1e-4f * peak) continue;
        printf("%s: %s %d gives %g, not %g\n", set->name, what, detail, actual[i], expected[i]);
        failures++;
        return;
    }
}

// MAX_GROUP rows of blocks, each in a slot of `32 * length / 8` bytes, times `rows` rows of `x`.
static void multiply(const isa *set, int type, const uint8_t *weights, const float *x, int rows, float *out) {
    const weight_format *format = set->formats[type];
    const act_format *act = format->activations;
    static _Alignas(64) char packed[MAX_GROUP * ROW_BYTES], rounded[MAX_TILE * ROW_BYTES];
    for (int r = 0; r < rows; r++) act->quantize(x + r * COLUMNS, COLUMNS, rounded + r * act->size, rows * act->size);
    for (int first = 0; first < MAX_GROUP; first += set->group) {
        for (int lane = 0; lane < set->group; lane++)
            for (int b = 0; b < COLUMNS / format->length; b++)
                format->pack(weights + (first + lane) * ROW_BYTES + 4 * b * format->length, lane,
                             packed + b * format->size);
        float sums[MAX_TILE][MAX_GROUP] = {{0}};
        format->tile(packed, COLUMNS, rounded, rows, sums);
        for (int r = 0; r < rows; r++) memcpy(out + r * MAX_GROUP + first, sums[r], set->group * sizeof(float));
    }
}

static void check_tiles(const isa *set, int type, bool extreme) {
    static uint8_t weights[MAX_GROUP * ROW_BYTES];
    static const uint8_t fills[] = {0x00, 0x7b, 0x80, 0xfb, 0x0f, 0xf0, 0x77, 0x88};
    // Scales stay finite and moderate: no byte is the top of an infinite half or a huge float.
    for (size_t i = 0; i < sizeof weights; i++) weights[i] = extreme ? fills[i / ROW_BYTES % 8] : rand() & 0xbf;
    const bool wide_floats = type == GGML_TYPE_F32 || type == GGML_TYPE_BF16;
    for (size_t i = 0; i < sizeof weights; i++) {
        if (wide_floats && i % 2) weights[i] = 0x3f;
        if (type == GGML_TYPE_IQ1_M && i % 1024 == 55) weights[i] &= 0xbf;
        if (type == GGML_TYPE_MXFP4 && i % 128 == 0) weights[i] = 127;
    }
    float x[MAX_TILE * COLUMNS], expected[MAX_TILE * MAX_GROUP], actual[MAX_TILE * MAX_GROUP], alone[MAX_GROUP];
    for (int i = 0; i < MAX_TILE * COLUMNS; i++)
        x[i] = extreme ? (i / COLUMNS % 2 ? -127 : 127) : i % 32 == 0 ? 127 : i % 32 == 1 ? 0 : roundf(8 * uniform());
    multiply(&dg_generic, type, weights, x, MAX_TILE, expected);
    for (int rows = 1; rows <= MAX_TILE; rows++) {
        multiply(set, type, weights, x, rows, actual);
        expect_close(set, "type", type, actual, expected, rows * MAX_GROUP);
        multiply(set, type, weights, x + (rows - 1) * COLUMNS, 1, alone);
        if (memcmp(alone, actual + (rows - 1) * MAX_GROUP, sizeof alone) == 0) continue;
        printf("%s: type %d gives other bits in %d rows than alone\n", set->name, type, rows);
        failures++;
    }
}

// One block of cells, as keys and as values, through a whole attention.
static void attend(const isa *set, const cell_block *block, const float *queries, float *out) {
    static const uint16_t mask[CELLS] = {0, 0xfc00, 0, 0, 0xfc00};
    static _Alignas(64) char packed[MAX_CELLS * 4 * SIZE], rounded[MAX_TILE * 4 * SIZE];
    float scores[MAX_TILE * MAX_CELLS];
    softmax state[MAX_TILE];
    for (int i = 0; i < block->queries; i++) begin_softmax(&state[i], mask, -1);
    if (block->type == GGML_TYPE_Q8_0) {
        const act_format *format = set->bytes->queries;
        for (int i = 0; i < block->queries; i++)
            format->quantize(queries + i * SIZE, SIZE, rounded + i * format->size, block->queries * format->size);
        set->bytes->pack_keys(block, packed);
        set->bytes->score(block, packed, rounded, scores, state);
    } else set->floats->score(block, queries, scores, state);
    for (int i = 0; i < block->queries; i++) find_peak(&state[i]);
    memset(out, 0, block->queries * SIZE * sizeof(float));
    set->floats->accumulate_values(block, out, scores, state);
    for (int i = 0; i < block->queries * SIZE; i++) out[i] += total_weight(&state[i / SIZE]);
}

static void check_floats(const isa *set, enum ggml_type type) {
    static _Alignas(4) uint8_t cache[MAX_CELLS][4 * SIZE];
    cell_block block = {.cells = CELLS, .size = SIZE, .type = type, .params = {.scale = 0.0001f}};
    block.ahead = block.rows, block.ahead_count = CELLS;
    for (int c = 0; c < MAX_CELLS; c++) {
        block.rows[c] = (const char *)cache[c];
        for (int i = 0; i < 4 * SIZE; i++) cache[c][i] = rand() & 0xbf;
    }
    float queries[MAX_TILE * SIZE], expected[CELLS * SIZE], actual[CELLS * SIZE];
    // Whole numbers, which every set rounds to themselves.
    for (int i = 0; i < MAX_TILE * SIZE; i++) queries[i] = i % 32 ? roundf(127 * uniform()) : 127;
    for (block.queries = 1; block.queries <= MAX_TILE; block.queries++) {
        attend(&dg_generic, &block, queries, expected);
        attend(set, &block, queries, actual);
        expect_close(set, "attention over type", type, actual, expected, block.queries * SIZE);
    }
    dg_generic.floats->stage(&block, expected);
    set->floats->stage(&block, actual);
    expect_close(set, "staging type", type, actual, expected, CELLS * SIZE);

    for (int i = 0; i < MAX_TILE * SIZE; i++) queries[i] = uniform();
    int32_t indices[4];
    dg_generic.floats->select_largest(queries, 701, 4, indices, expected);
    set->floats->select_largest(queries, 701, 4, indices, actual);
    expected[4] = dg_generic.floats->sum_exponentials(queries, 701, 1) / 701;
    actual[4] = set->floats->sum_exponentials(queries, 701, 1) / 701;
    expect_close(set, "the largest", 4, actual, expected, 5);
}

static void check_delta_rule(const isa *set) {
    enum { STATE = STATE_ROWS * SIZE };
    float inputs[3 * SIZE], expected[STATE + STATE_ROWS], actual[STATE + STATE_ROWS];
    for (int i = 0; i < 3 * SIZE; i++) inputs[i] = uniform() / 4;
    for (int i = 0; i < STATE; i++) actual[i] = uniform();
    const delta_step step = {SIZE, inputs, inputs + SIZE, inputs + 2 * SIZE, 0.9f, 0.6f};
    dg_generic.floats->delta_rule(&step, actual, expected, expected + STATE);
    set->floats->delta_rule(&step, actual, actual, actual + STATE);
    expect_close(set, "the delta rule of size", SIZE, actual, expected, STATE + STATE_ROWS);

    // The state serves as three tokens' inputs, and then as weights.
    float convolved[2][3 * CONV_CHANNELS];
    dg_generic.floats->convolve(actual, actual + STATE / 2, 3, convolved[0], CONV_CHANNELS);
    set->floats->convolve(actual, actual + STATE / 2, 3, convolved[1], CONV_CHANNELS);
    expect_close(set, "the convolution of width", CONV_WIDTH, convolved[1], convolved[0], 3 * CONV_CHANNELS);
}

int main(void) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++)
        for (int i = 0; i < 1 << 12; i++) dg_codes[type][i] = rand() * 2u & 0x77777777;
    const isa *set;
    for (int index = 0; (set = dg_isa_at(index)); index++) {
        for (int type = 0; type < GGML_TYPE_COUNT; type++)
            for (int extreme = 0; extreme < 2 && set->formats[type]; extreme++) check_tiles(set, type, extreme);
        check_floats(set, GGML_TYPE_F16);
        check_floats(set, GGML_TYPE_F32);
        check_floats(set, GGML_TYPE_Q8_0);
        check_delta_rule(set);
        printf("checked %s\n", set->name);
    }
    return failures != 0;
}
