// The operations that each instruction set supplies, in plain C: this is their definition.
#pragma once
#include <math.h>

#include "vectors.h"

#define EACH_LANE(lane) for (int lane = 0; lane < LANES; lane++)

// Narrow sums are pairs of 16-bit sums in each lane, which overflow after a few products. A set with
// them also has `multiply_wide`: see `x86/maddubs.h`.
#define NARROW_SUMS 0
// `multiply_bytes` takes weights of a whole byte unsigned, with this zero point; if 0, signed.
#define BYTE_ZERO 0

// A signed byte for each lane.
INLINE ints load_bytes(const void *from) {
    ints values;
    EACH_LANE (lane) values[lane] = ((const int8_t *)from)[lane];
    return values;
}

// Two unsigned bytes for each lane, as its 16-bit halves.
INLINE ints load_byte_pairs(const void *from) {
    const uint8_t *bytes = from;
    ints values;
    EACH_LANE (lane) values[lane] = bytes[2 * lane] | bytes[2 * lane + 1] << 16;
    return values;
}

// An unsigned 16-bit number for each lane.
INLINE ints load_shorts(const void *from) {
    uint16_t numbers[LANES];
    memcpy(numbers, from, sizeof numbers);
    ints values;
    EACH_LANE (lane) values[lane] = numbers[lane];
    return values;
}

INLINE floats load_halves(const void *from) {
    const ints bits = load_shorts(from);
    // Scaling rebiases the exponent, and makes subnormals normal.
    const floats magnitude = (floats)((bits & 0x7fff) << 13) * 0x1p112f;
    const ints not_finite = (bits & 0x7c00) == 0x7c00;
    return (floats)((ints)magnitude | (not_finite & 0x7f800000) | (ints)((words)(bits & 0x8000) << 16));
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    EACH_LANE (lane) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
}

// Each byte, from 0 to 15, through a table.
INLINE ints look_up(const int8_t table[16], ints nibbles) {
    uint8_t bytes[4 * LANES];
    memcpy(bytes, &nibbles, sizeof bytes);
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = (uint8_t)table[bytes[i]];
    return load_ints(bytes);
}

// Each lane's entry of a table.
INLINE ints gather(const uint32_t *table, const uint8_t *indices, int width) {
    ints values;
    EACH_LANE (lane) values[lane] = (int32_t)table[index_at(indices, width, lane)];
    return values;
}

// Sixteen bytes from `at` in each lane's own row, as four vectors of four bytes a lane.
INLINE void load_quads(const char *const *rows, size_t at, ints quads[4]) {
    for (int i = 0; i < 4; i++)
        EACH_LANE (lane) quads[i][lane] = load_i32(rows[lane] + at + 4 * i);
}

// `sums`, or 0 if `first`, plus each lane's four weights times the four activations at `x`.
INLINE ints multiply_bytes(bool first, ints sums, ints weights, const void *x) {
    int8_t bytes[LANES][4];
    memcpy(bytes, &weights, sizeof bytes);
    if (first) sums = (ints){0};
    EACH_LANE (lane)
        for (int i = 0; i < 4; i++) sums[lane] += bytes[lane][i] * ((const int8_t *)x)[i];
    return sums;
}

// `total` plus such sums times each lane's scale.
INLINE ints add_scaled(ints total, ints sums, ints scales) { return total + sums * scales; }

// Such sums as whole lanes.
INLINE ints widen(ints sums) { return sums; }

// Like `multiply_bytes`, for two 16-bit weights in each lane and the two 16-bit numbers at `x`.
INLINE ints multiply_pairs(bool first, ints sums, ints pairs, const int16_t *x) {
    return (first ? (ints){0} : sums) + (pairs & 0xffff) * x[0] + (pairs >> 16) * x[1];
}

INLINE floats maximum(floats a, floats b) {
    EACH_LANE (lane) a[lane] = a[lane] > b[lane] ? a[lane] : b[lane];
    return a;
}

INLINE bool any_above(floats values, float floor) {
    bool any = false;
    EACH_LANE (lane) any |= values[lane] > floor;
    return any;
}

// The sum of each of four vectors' lanes, all in one order.
INLINE void store_four_sums(float *to, const floats vectors[4]) {
    for (int i = 0; i < 4; i++) {
        to[i] = 0;
        EACH_LANE (lane) to[i] += vectors[i][lane];
    }
}
