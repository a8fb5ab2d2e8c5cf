// AVX2: any x86-64 CPU since Haswell and Zen.
#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "ymm.h"

INLINE ints low_half_twice(ints lanes) {
    return (ints)_mm256_shuffle_epi8((__m256i)lanes, _mm256_set_epi64x(0x0d0c0d0c09080908, 0x0504050401000100,
                                                                       0x0d0c0d0c09080908, 0x0504050401000100));
}

#include "maddubs.h"

INLINE bool any_above(floats values, float floor) {
    return _mm256_movemask_ps(_mm256_cmp_ps(values, broadcast_f32(floor), _CMP_GT_OQ));
}

INLINE void store_four_sums(float *to, const floats v[4]) {
    const __m256 a = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
    const __m256 b = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
    const __m256 four = _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
    _mm_storeu_ps(to, _mm256_castps256_ps128(four) + _mm256_extractf128_ps(four, 1));
}

#include "../generic/floats.h"

const float_kernels dg_avx2_floats = FLOAT_KERNELS(NULL);
const isa dg_avx2 = {"avx2", has_avx2, LANES, formats, &dg_avx2_floats, &byte_keys};
#endif
