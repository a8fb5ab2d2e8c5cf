// A set's kernels that work in floats: SwiGLU and scans of a row of logits here, and the rest beside.
#pragma once
#include <math.h>

#include "attention.h"
#include "delta_rule.h"

static TARGET void swiglu(float *gate, const float *up, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) {
        const floats x = load_floats(gate + at), small = exp_negative((floats)((ints)x | INT32_MIN));
        const floats above = (floats)(((ints)small & (x < 0)) | ((ints)broadcast_f32(1) & ~(x < 0)));
        store_floats(gate + at, x * above / (1 + small) * load_floats(up + at));
    }
}

static TARGET void select_largest(const float *logits, int count, int k, int32_t *indices, float *values) {
    for (int i = 0; i < k; i++) indices[i] = 0, values[i] = -INFINITY;
    for (int at = 0; at < count;) {
        const float floor = values[k - 1];
        while (at + LANES <= count && !any_above(load_floats(logits + at), floor)) at += LANES;
        for (const int end = at + LANES < count ? at + LANES : count; at < end; at++)
            if (logits[at] > values[k - 1]) insert_largest(at, logits[at], k, indices, values);
    }
}

static TARGET float sum_exponentials(const float *logits, int count, float peak) {
    floats sums = {0};
    int at = 0;
    for (; at + LANES <= count; at += LANES) sums += exp_negative(load_floats(logits + at) - peak);
    float sum = 0;
    UNROLLED (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    for (; at < count; at++) sum += expf(logits[at] - peak);
    return sum;
}

#define FLOAT_KERNELS(narrower) \
    {LANES, narrower, stage, score, accumulate_values, delta_rule, convolve, swiglu, select_largest, sum_exponentials}
