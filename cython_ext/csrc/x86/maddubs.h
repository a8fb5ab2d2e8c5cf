// The one body of the sets without VNNI. Their byte products add up in 16 bits.
#pragma once

#define NARROW_SUMS 1
#define BYTE_ZERO 128

// Assembly, because the order matters: with the rows interleaved, no addition waits for the one
// before it. Compilers regroup the sums by row instead, which is a quarter slower.
#define MULTIPLY(multiply, add)                                                                             \
    ints four = broadcast_i32(load_i32(x));                                                                 \
    if (first) __asm__ volatile(multiply " %2, %1, %0" : "=" VECTOR(sums) : VECTOR(weights), VECTOR(four)); \
    else                                                                                                    \
        __asm__ volatile(multiply " %1, %2, %1; " add " %1, %0, %0"                                         \
                         : "+" VECTOR(sums), "+&" VECTOR(four)                                              \
                         : VECTOR(weights));                                                                \
    return sums

INLINE ints multiply_bytes(bool first, ints sums, ints weights, const void *x) { MULTIPLY("vpmaddubsw", "vpaddw"); }

INLINE ints multiply_pairs(bool first, ints sums, ints weights, const void *x) { MULTIPLY("vpmaddwd", "vpaddd"); }

// Signed weights times activations of 16 bits, in the order 0, 2, 1, 3, into whole lanes. Each
// weight stays in the top of a 16-bit half, so the sums are 256 times too large.
INLINE ints multiply_wide(bool first, ints sums, ints weights, const void *x) {
    const ints even = (ints)((shorts)weights << 8), odd = weights & (int32_t)0xff00ff00;
    return multiply_pairs(false, multiply_pairs(first, sums, even, x), odd, (const int16_t *)x + 2);
}

INLINE ints add_halves(ints sums, ints factors) {
    __asm__("vpmaddwd %2, %1, %0" : "=" VECTOR(sums) : VECTOR(sums), VECTOR(factors));
    return sums;
}

INLINE ints add_scaled(ints total, ints sums, ints scales) { return total + add_halves(sums, low_half_twice(scales)); }

INLINE ints widen(ints sums) { return add_halves(sums, broadcast_i32(0x00010001)); }

#include "../generic/formats.h"
