// AVX2 helpers. Only functions marked AVX2 use the extension, so the rest runs on any x86-64.
#pragma once
#if defined(__x86_64__)
#define DG_X86 1
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define AVX2_INLINE static inline __attribute__((always_inline)) AVX2
#define UNROLL _Pragma("GCC unroll 16")

AVX2_INLINE __m256i load(const void *from) { return _mm256_loadu_si256(from); }

AVX2_INLINE void store(void *to, __m256i value) { _mm256_storeu_si256(to, value); }

AVX2_INLINE __m256 load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

// Four bytes, in every lane.
AVX2_INLINE __m256i spread(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return _mm256_set1_epi32(word);
}

AVX2_INLINE float lane_max(__m256 x) {
    __m128 m = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    m = _mm_max_ps(m, _mm_movehl_ps(m, m));
    return _mm_cvtss_f32(_mm_max_ss(m, _mm_movehdup_ps(m)));
}

// e^x for x <= 0, within 3e-7. Exactly 0 below -87, -Inf included; NaN stays NaN.
AVX2_INLINE __m256 exp_negative(__m256 x) {
    const __m256 n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 r = _mm256_fnmadd_ps(n, _mm256_set1_ps(0.693359375f), x);
    r = _mm256_fnmadd_ps(n, _mm256_set1_ps(-2.12194440e-4f), r);
    static const float taylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    __m256 y = _mm256_set1_ps(1.f / 720);
    UNROLL for (int i = 0; i < 6; i++) y = _mm256_fmadd_ps(y, r, _mm256_set1_ps(taylor[i]));
    const __m256i power = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
    y *= _mm256_castsi256_ps(_mm256_slli_epi32(power, 23));
    return _mm256_andnot_ps(_mm256_cmp_ps(x, _mm256_set1_ps(-87), _CMP_LT_OQ), y);
}
#endif
