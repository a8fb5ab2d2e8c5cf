// AVX-512 without VNNI: Skylake's Xeon and Core X.
#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq")))
#include "zmm.h"

INLINE ints low_half_twice(ints lanes) {
    return (ints)_mm512_shuffle_epi8((__m512i)lanes, _mm512_set4_epi32(0x0d0c0d0c, 0x09080908, 0x05040504, 0x01000100));
}

#include "maddubs.h"

INLINE bool any_above(floats values, float floor) {
    return _mm512_cmp_ps_mask(values, broadcast_f32(floor), _CMP_GT_OQ);
}

INLINE void store_four_sums(float *to, const floats v[4]) {
    const __m512 a = _mm512_unpacklo_ps(v[0], v[1]) + _mm512_unpackhi_ps(v[0], v[1]);
    const __m512 b = _mm512_unpacklo_ps(v[2], v[3]) + _mm512_unpackhi_ps(v[2], v[3]);
    const __m512 four = _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xee);
    const __m256 two = _mm512_castps512_ps256(four) + _mm512_extractf32x8_ps(four, 1);
    _mm_storeu_ps(to, _mm256_castps256_ps128(two) + _mm256_extractf128_ps(two, 1));
}

#include "../generic/floats.h"

const float_kernels dg_avx512_floats = FLOAT_KERNELS(&dg_avx2_floats);
const isa dg_avx512 = {"avx512", has_avx512, LANES, formats, &dg_avx512_floats, &byte_keys};
#endif
