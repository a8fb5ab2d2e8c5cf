// Activations, rounded a block at a time. Plain loops, which the compiler vectorises for each set.
#pragma once
#include "vectors.h"

// What a type's tile needs of its activations.
typedef struct {
    int sub;    // the weights that share a scale: 16 or 32
    int zero;   // the stored value of a weight of 0
    bool full;  // its weights take a whole byte, and so `multiply_full`
} quantisation;

// A `bias` starts a sub-block's sums at minus the zero point times its activations. Narrow sums may
// then wrap on the way, and still end on the true value, which fits.
typedef struct {
    int32_t bias[16];
    int16_t sums[16];
    float d, pad[7];
    int8_t q[];
} act_256;

typedef struct {
    int32_t bias;
    float d, sum, pad;
    int8_t q[];
} act_32;

#define ACT_BYTES(full) ((full) && WIDE_ACTIVATIONS ? 2 : 1)

// Sets `*step`, and returns what to multiply by so that the largest magnitude becomes `top`.
INLINE float choose_step(const float *values, int count, float top, float *step) {
    // Magnitudes order as integers, with NaN above all, so a NaN reaches the step and the result.
    int32_t largest = 0;
    for (int i = 0; i < count; i++) {
        const int32_t bits = load_i32(values + i) & INT32_MAX;
        largest = bits > largest ? bits : largest;
    }
    float peak;
    memcpy(&peak, &largest, sizeof peak);
    *step = peak / top;
    return peak > 1e-30f ? top / peak : 0;
}

INLINE int32_t rounded(float value) {
    value += ROUNDER;
    return load_i32(&value);
}

INLINE void round_bytes(const float *restrict values, int count, float factor, int8_t *restrict q) {
    for (int i = 0; i < count; i++) q[i] = (int8_t)rounded(values[i] * factor);
}

INLINE void round_wide(const float *restrict values, int count, float factor, int8_t *restrict q) {
    static const int order[4] = {0, 2, 1, 3};
    for (int i = 0; i < count; i += 4)
        UNROLL for (int j = 0; j < 4; j++) ((int16_t *)q)[i + j] = (int16_t)rounded(values[i + order[j]] * factor);
}

// Returns the sum of `count` bytes, and sets their `*bias`.
INLINE int sum_bytes(const int8_t *q, int count, quantisation kind, int32_t *bias) {
    const uint64_t every_other = 0x00ff00ff00ff00ff;
    uint64_t pairs = 0;
    UNROLL for (int i = 0; i < count; i += 8) {
        uint64_t bytes;
        memcpy(&bytes, q + i, sizeof bytes);
        bytes ^= 0x8080808080808080;
        pairs += (bytes & every_other) + (bytes >> 8 & every_other);
    }
    pairs += pairs >> 32;
    // What each half of a narrow lane multiplies: the first two bytes of every four, and the others.
    const int low = (int)(pairs & 0xffff) - 64 * count, high = (int)(pairs >> 16 & 0xffff) - 64 * count;
    if (NARROW_SUMS && !kind.full) *bias = (int32_t)((uint16_t)(-kind.zero * low) | (uint32_t)(-kind.zero * high) << 16);
    else *bias = -kind.zero * (low + high);
    return low + high;
}

INLINE void quantize_256(quantisation kind, const float *values, act_256 *to) {
    const float factor = choose_step(values, 256, 127, &to->d);
    if (ACT_BYTES(kind.full) == 2) {
        round_wide(values, 256, factor, to->q);
        return;
    }
    round_bytes(values, 256, factor, to->q);
    for (int s = 0; s < 256 / kind.sub; s++) to->sums[s] = (int16_t)sum_bytes(to->q + s * kind.sub, kind.sub, kind, &to->bias[s]);
}

INLINE void quantize_32(quantisation kind, const float *values, act_32 *to) {
    if (ACT_BYTES(kind.full) == 2) {
        // As fine as the sums allow. A multiple of 127, so it keeps all that bytes would.
        round_wide(values, 32, choose_step(values, 32, 127 * 16, &to->d), to->q);
        to->d /= 256;
        return;
    }
    round_bytes(values, 32, choose_step(values, 32, 127, &to->d), to->q);
    to->sum = to->d * (float)sum_bytes(to->q, 32, kind, &to->bias);
}
