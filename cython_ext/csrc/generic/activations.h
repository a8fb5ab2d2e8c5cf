// Activations, rounded a block at a time. Plain loops, which the compiler vectorises for each set.
#pragma once
#include <stdlib.h>

#include "vectors.h"

// What a type's tile needs of its activations.
typedef struct {
    int sub;      // the weights that share a scale: 16 or 32
    int zero;     // the stored value of a weight of 0
    int largest;  // the largest magnitude of a weight
    bool wide;    // activations take 16 bits each, for `multiply_wide`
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
    int32_t bias[2];
    float d, sum;
    int8_t q[];
} act_32;

#define ACT_SIZE(length, wide) (sizeof(act_##length) + length * ((wide) ? 2 : 1))

INLINE float largest_magnitude(const float *values, int count) {
    // Magnitudes order as integers, with NaN above all, so a NaN reaches the step and the result.
    int32_t largest = 0;
    for (int i = 0; i < count; i++) {
        const int32_t bits = load_i32(values + i) & INT32_MAX;
        largest = bits > largest ? bits : largest;
    }
    float peak;
    memcpy(&peak, &largest, sizeof peak);
    return peak;
}

INLINE float factor_for(float peak, int top) { return peak > 1e-30f ? (float)top / peak : 0; }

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
        UNROLLED (int j = 0; j < 4; j++) ((int16_t *)q)[i + j] = (int16_t)rounded(values[i + order[j]] * factor);
}

// The largest integer to round to, given the activations rounded to 127. It is less where a narrow
// sum could overflow, or a pair of products saturate: in practice, only with weights of a whole byte.
INLINE int headroom(quantisation kind, const int8_t *q, int count) {
    const int terms = kind.sub / 2, sum_limit = INT16_MAX / kind.largest;
    if (!NARROW_SUMS || 127 * terms <= sum_limit) return 127;
    uint16_t pairs[128], pair = 0, sum = 0;
    for (int i = 0; i < count / 2; i++) {
        pairs[i] = (uint16_t)(abs(q[2 * i]) + abs(q[2 * i + 1]));
        pair = pairs[i] > pair ? pairs[i] : pair;
    }
    for (int s = 0; s < count / 2; s += terms) {
        uint32_t both = 0;
        UNROLLED (int i = 0; i < terms; i += 2) both += (uint32_t)load_i32(pairs + s + i);
        const uint16_t low = (uint16_t)both, high = (uint16_t)(both >> 16), larger = low > high ? low : high;
        sum = larger > sum ? larger : sum;
    }
    // Each of the two roundings may add half a step to every term.
    const int pair_limit = INT16_MAX / (kind.zero + kind.largest);
    const int by_sum = sum <= sum_limit ? 127 : 127 * (sum_limit - terms / 2) / (sum + terms / 2);
    const int by_pair = pair <= pair_limit ? 127 : 127 * (pair_limit - 1) / (pair + 1);
    return by_sum < by_pair ? by_sum : by_pair;
}

// Returns the step.
INLINE float round_to_fit(quantisation kind, const float *values, int count, int8_t *q) {
    const float peak = largest_magnitude(values, count);
    round_bytes(values, count, factor_for(peak, 127), q);
    const int top = headroom(kind, q, count);
    if (top < 127) round_bytes(values, count, factor_for(peak, top), q);
    return peak / (float)top;
}

// Returns the sum of a sub-block's bytes, and sets their `*bias`.
INLINE int sum_bytes(quantisation kind, const int8_t *q, int32_t *bias) {
    const uint64_t every_other = 0x00ff00ff00ff00ff;
    uint64_t pairs = 0;
    UNROLLED (int i = 0; i < kind.sub; i += 8) {
        uint64_t bytes;
        memcpy(&bytes, q + i, sizeof bytes);
        bytes ^= 0x8080808080808080;
        pairs += (bytes & every_other) + (bytes >> 8 & every_other);
    }
    pairs += pairs >> 32;
    // What each half of a narrow lane multiplies: the first two bytes of every four, and the others.
    const int low = (int)(pairs & 0xffff) - 64 * kind.sub, high = (int)(pairs >> 16 & 0xffff) - 64 * kind.sub;
    if (NARROW_SUMS) *bias = (int32_t)((uint16_t)(-kind.zero * low) | (uint32_t)(-kind.zero * high) << 16);
    else *bias = -kind.zero * (low + high);
    return low + high;
}

INLINE void quantize_256(quantisation kind, const float *values, act_256 *to) {
    to->d = round_to_fit(kind, values, 256, to->q);
    for (int s = 0; s < 256 / kind.sub; s++) to->sums[s] = (int16_t)sum_bytes(kind, to->q + s * kind.sub, &to->bias[s]);
}

INLINE void quantize_32(quantisation kind, const float *values, act_32 *to) {
    if (kind.wide) {
        // As fine as the sums allow. A multiple of 127, so it keeps all that bytes would.
        const int top = 127 * 16;
        const float peak = largest_magnitude(values, 32);
        round_wide(values, 32, factor_for(peak, top), to->q);
        to->d = peak / (float)(256 * top);
        return;
    }
    to->d = round_to_fit(kind, values, 32, to->q);
    int sum = 0;
    for (int s = 0; s < 32 / kind.sub; s++) sum += sum_bytes(kind, to->q + s * kind.sub, &to->bias[s]);
    to->sum = to->d * (float)sum;
}
