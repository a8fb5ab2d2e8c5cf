// The one body of the VNNI sets. Each supplies `dot_bytes` and `dot_pairs`: vpdpbusd and vpdpwssd
// with a broadcast operand.
#pragma once

#define NARROW_SUMS 0
#define BYTE_ZERO 128

INLINE ints multiply_bytes(bool first, ints sums, ints weights, const void *x) {
    return dot_bytes(first ? (ints){0} : sums, weights, x);
}

INLINE ints multiply_pairs(bool first, ints sums, ints pairs, const void *x) {
    return dot_pairs(first ? (ints){0} : sums, pairs, x);
}

INLINE ints add_scaled(ints total, ints sums, ints scales) { return total + sums * scales; }

INLINE ints widen(ints sums) { return sums; }

#include "../generic/formats.h"
