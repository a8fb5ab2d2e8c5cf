// What the sets with 256-bit vectors share. `generic/scalar.h` says what each computes.
#pragma once
#include <immintrin.h>

#define LANES 8
#define FEW_REGISTERS
// The assembler's name for a register.
#define VECTOR "x"
#include "../generic/vectors.h"
#include "gather.h"

INLINE ints load_bytes(const void *from) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

INLINE ints load_byte_pairs(const void *from) { return (ints)_mm256_cvtepu8_epi16(_mm_loadu_si128(from)); }

INLINE ints load_shorts(const void *from) { return (ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }

INLINE floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE ints look_up(const int8_t table[16], ints nibbles) {
    return (ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                     (__m256i)nibbles);
}

INLINE ints gather(const uint32_t *table, const uint8_t *indices, int width) {
    return (ints)gather_eight(table, indices, width);
}

INLINE void load_quads(const char *const *rows, size_t at, ints quads[4]) {
    __m256i v[4];
    UNROLLED (int i = 0; i < 4; i++)
        v[i] = _mm256_loadu2_m128i((const void *)(rows[i + 4] + at), (const void *)(rows[i] + at));
    UNROLLED (int i = 0; i < 2; i++) {
        const __m256i a = i ? _mm256_unpackhi_epi32(v[0], v[1]) : _mm256_unpacklo_epi32(v[0], v[1]);
        const __m256i b = i ? _mm256_unpackhi_epi32(v[2], v[3]) : _mm256_unpacklo_epi32(v[2], v[3]);
        quads[2 * i] = (ints)_mm256_unpacklo_epi64(a, b), quads[2 * i + 1] = (ints)_mm256_unpackhi_epi64(a, b);
    }
}

INLINE floats maximum(floats a, floats b) { return _mm256_max_ps(a, b); }

// Every CPU with the first two has F16C as well.
static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

extern const float_kernels dg_avx2_floats;
