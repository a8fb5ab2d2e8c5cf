// The inner loops of a hybrid's recurrence, and of the convolution before it.
#pragma once
#include <math.h>

#include "vectors.h"

// With s a row of the state:  change = beta * (v - decay * s . k),  s' = decay * s + change * k,
// and the output is s' . q / sqrt(size), which is found from the old row so that one read serves both.
static TARGET void delta_rule(const delta_step *step, const float *state, float *next, float *out) {
    const int size = step->size;
    const float *q = step->q, *k = step->k;
    const floats decay = broadcast_f32(step->decay);
    floats overlaps[4] = {{0}};
    for (int d = 0; d < size; d += LANES)
        overlaps[0] = multiply_add(load_floats(q + d), load_floats(k + d), overlaps[0]);
    float overlap[4];
    store_four_sums(overlap, overlaps);

    float recalled[STATE_ROWS], asked[STATE_ROWS], changes[STATE_ROWS];
    for (int row = 0; row < STATE_ROWS; row += 4) {
        floats by_k[4] = {{0}}, by_q[4] = {{0}};
        for (int d = 0; d < size; d += LANES) {
            const floats key = load_floats(k + d), query = load_floats(q + d);
            UNROLLED (int i = 0; i < 4; i++) {
                const int at = (row + i) * size + d;
                // The rows that come next, in both places.
                __builtin_prefetch(state + at + STATE_ROWS * size, 0, 2);
                __builtin_prefetch(next + at + STATE_ROWS * size, 0, 2);
                floats old = load_floats(state + at);
                HOLD(old);
                by_k[i] = multiply_add(old, key, by_k[i]);
                by_q[i] = multiply_add(old, query, by_q[i]);
            }
        }
        store_four_sums(recalled + row, by_k);
        store_four_sums(asked + row, by_q);
    }
    const float scale = 1 / sqrtf((float)size);
    for (int row = 0; row < STATE_ROWS; row++) changes[row] = step->beta * (step->v[row] - step->decay * recalled[row]);
    for (int row = 0; row < STATE_ROWS; row++)
        out[row] = scale * (step->decay * asked[row] + changes[row] * overlap[0]);
    for (int row = 0; row < STATE_ROWS; row += 4) {
        floats change[4];
        UNROLLED (int i = 0; i < 4; i++) change[i] = broadcast_f32(changes[row + i]);
        for (int d = 0; d < size; d += LANES) {
            const floats key = load_floats(k + d);
            UNROLLED (int i = 0; i < 4; i++) {
                const int at = (row + i) * size + d;
                store_floats(next + at, multiply_add(change[i], key, decay * load_floats(state + at)));
            }
        }
    }
}

static TARGET void convolve(const float *inputs, const float *weights, int64_t tokens, float *out, int64_t stride) {
    const char *rows[CONV_CHANNELS];
    ints taps[CONV_CHANNELS / LANES][CONV_WIDTH], window[CONV_WIDTH];
    for (int c = 0; c < CONV_CHANNELS; c++) rows[c] = (const char *)(weights + c * CONV_WIDTH);
    for (int c = 0; c < CONV_CHANNELS; c += LANES) load_quads(rows + c, 0, taps[c / LANES]);
    for (int c = 0; c < CONV_CHANNELS; c++) rows[c] = (const char *)(inputs + c * (tokens + CONV_WIDTH - 1));
    for (int64_t token = 0; token < tokens; token++, out += stride)
        for (int c = 0; c < CONV_CHANNELS; c += LANES) {
            load_quads(rows + c, token * sizeof(float), window);
            floats sum = {0};
            UNROLLED (int i = 0; i < CONV_WIDTH; i++)
                sum = multiply_add((floats)window[i], (floats)taps[c / LANES][i], sum);
            store_floats(out + c, sum);
        }
}
