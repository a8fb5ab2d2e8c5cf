// Vectors of LANES 32-bit lanes. The files in this folder are written in them, once for all sets.
//
// A set's source defines LANES and TARGET, includes this, defines the few operations that C has no
// operator for, and then includes `formats.h` or `floats.h`. `scalar.h` says what those compute.
#pragma once
#include <string.h>

#include "../isa.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
// `for` loops. The sets that exist only to check the others should be quick to compile, and not to run.
#define ROLLED(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)
#ifdef REFERENCE
#define UNROLLED ROLLED
#else
#define UNROLLED(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#endif

// Keeps a vector in a register, as it is.
#ifdef VECTOR
#define HOLD(vector) __asm__("" : "+" VECTOR(vector))
#else
#define HOLD(vector)
#endif

typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));

INLINE int32_t load_i32(const void *from) {
    int32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

// Number `i` of some that take `width` bytes each: 1 or 2.
INLINE size_t index_at(const uint8_t *indices, int width, int i) {
    uint16_t wide;
    if (width == 1) return indices[i];
    memcpy(&wide, indices + 2 * i, sizeof wide);
    return wide;
}

INLINE ints load_ints(const void *from) {
    ints values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE floats load_floats(const void *from) { return (floats)load_ints(from); }

INLINE void store_floats(void *to, floats values) { memcpy(to, &values, sizeof values); }

INLINE ints broadcast_i32(int32_t value) { return value + (ints){0}; }

INLINE floats broadcast_f32(float value) { return value - (floats){0}; }

INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }

// Adding this leaves a small float rounded to an integer, in the low bits of the sum.
#define ROUNDER 12582912.f
