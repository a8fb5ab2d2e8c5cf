// What the sets with 512-bit vectors share. `generic/scalar.h` says what each computes.
#pragma once
#include <immintrin.h>

#define LANES 16
// The assembler's name for a register.
#define VECTOR "v"
// On Zen 4, one step straight into L1 streams a quarter less at four rows.
#ifndef PREFETCH_NEAR
#define PREFETCH_NEAR 1024
#define PREFETCH_FAR 8192
#endif
#include "../generic/vectors.h"
#include "gather.h"

INLINE ints load_bytes(const void *from) { return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }

INLINE ints load_byte_pairs(const void *from) { return (ints)_mm512_cvtepu8_epi16(_mm256_loadu_si256(from)); }

INLINE ints load_shorts(const void *from) { return (ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }

INLINE floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE ints look_up(const int8_t table[16], ints nibbles) {
    return (ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)nibbles);
}

INLINE ints gather(const uint32_t *table, const uint8_t *indices, int width) {
    return (ints)_mm512_inserti64x4(_mm512_castsi256_si512(gather_eight(table, indices, width)),
                                    gather_eight(table, indices + 8 * width, width), 1);
}

INLINE void load_quads(const char *const *rows, size_t at, ints quads[4]) {
    __m512i v[4];
    UNROLLED (int i = 0; i < 4; i++) {
        v[i] = _mm512_castsi128_si512(_mm_loadu_si128((const void *)(rows[i] + at)));
        v[i] = _mm512_inserti32x4(v[i], _mm_loadu_si128((const void *)(rows[i + 4] + at)), 1);
        v[i] = _mm512_inserti32x4(v[i], _mm_loadu_si128((const void *)(rows[i + 8] + at)), 2);
        v[i] = _mm512_inserti32x4(v[i], _mm_loadu_si128((const void *)(rows[i + 12] + at)), 3);
    }
    UNROLLED (int i = 0; i < 2; i++) {
        const __m512i a = i ? _mm512_unpackhi_epi32(v[0], v[1]) : _mm512_unpacklo_epi32(v[0], v[1]);
        const __m512i b = i ? _mm512_unpackhi_epi32(v[2], v[3]) : _mm512_unpacklo_epi32(v[2], v[3]);
        quads[2 * i] = (ints)_mm512_unpacklo_epi64(a, b), quads[2 * i + 1] = (ints)_mm512_unpackhi_epi64(a, b);
    }
}

INLINE floats maximum(floats a, floats b) { return _mm512_max_ps(a, b); }

// Every CPU with this has the other parts of AVX-512 that these sets use.
static bool has_avx512(void) { return __builtin_cpu_supports("avx512bw"); }

extern const float_kernels dg_avx512_floats, dg_avx2_floats;
