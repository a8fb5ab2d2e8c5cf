// AVX2. Its byte products add up in 16 bits, which a whole byte of weight would saturate.
#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define ROWS_AT_ONCE MAX_TILE
#define NARROW_SUMS 1
#define WIDE_ACTIVATIONS 1
#define FULL_ZERO 0
#define HOLD(vector) __asm__("" : "+x"(vector))
#include "ymm.h"

// Assembly, because the order matters: with the rows interleaved, no addition waits for the one
// before it. Compilers regroup the sums by row instead, which is a quarter slower.
#define MULTIPLY(multiply, add)                                                                  \
    ints four = broadcast_i32(load_i32(x));                                                      \
    if (first) __asm__ volatile(multiply " %2, %1, %0" : "=x"(sums) : "x"(weights), "x"(four));  \
    else __asm__ volatile(multiply " %1, %2, %1; " add " %1, %0, %0" : "+x"(sums), "+&x"(four) : "x"(weights)); \
    return sums

INLINE ints multiply_small(bool first, ints sums, ints weights, const void *x) { MULTIPLY("vpmaddubsw", "vpaddw"); }

INLINE ints multiply_pairs(bool first, ints sums, ints weights, const void *x) { MULTIPLY("vpmaddwd", "vpaddd"); }

INLINE ints multiply_full(bool first, ints sums, ints weights, const void *x) {
    const __m256i even = _mm256_slli_epi16((__m256i)weights, 8), odd = (__m256i)(weights & (int32_t)0xff00ff00);
    return multiply_pairs(false, multiply_pairs(first, sums, (ints)even, x), (ints)odd, (const int16_t *)x + 2);
}

INLINE ints add_scaled(ints total, ints sums, ints scales) {
    const __m256i low_half_twice = _mm256_set_epi64x(0x0d0c0d0c09080908, 0x0504050401000100, 0x0d0c0d0c09080908, 0x0504050401000100);
    return total + (ints)_mm256_madd_epi16((__m256i)sums, _mm256_shuffle_epi8((__m256i)scales, low_half_twice));
}

INLINE ints widen(ints sums) { return (ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

INLINE floats maximum(floats a, floats b) { return _mm256_max_ps(a, b); }

INLINE bool any_above(floats values, float floor) { return _mm256_movemask_ps(_mm256_cmp_ps(values, broadcast_f32(floor), _CMP_GT_OQ)); }

INLINE void store_four_sums(float *to, const floats v[4]) {
    const __m256 a = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
    const __m256 b = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
    const __m256 four = _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
    _mm_storeu_ps(to, _mm256_castps256_ps128(four) + _mm256_extractf128_ps(four, 1));
}

#include "../generic/floats.h"
#include "../generic/formats.h"

const float_kernels dg_avx2_floats = FLOAT_KERNELS;
const isa dg_avx2 = {"avx2", has_avx2, LANES, formats, &dg_avx2_floats};
#endif
