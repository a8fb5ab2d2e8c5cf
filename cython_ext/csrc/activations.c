// Quantising activations, a block at a time.
#include "avx2.h"
#include "layout.h"

#ifdef DG_X86
// Sets the block's step, and returns what to multiply by so that its peak becomes `top`.
AVX2_INLINE __m256 choose_step(const float *values, int count, float top, float *step) {
    // Magnitudes order as integers, with NaN above all, so a NaN reaches the step and the result.
    __m256i bits = _mm256_setzero_si256();
    for (int i = 0; i < count; i += 8)
        bits = _mm256_max_epi32(bits, _mm256_and_si256(load(values + i), _mm256_set1_epi32(INT32_MAX)));
    bits = _mm256_max_epi32(bits, _mm256_permute2x128_si256(bits, bits, 1));
    bits = _mm256_max_epi32(bits, _mm256_shuffle_epi32(bits, 0x4e));
    bits = _mm256_max_epi32(bits, _mm256_shuffle_epi32(bits, 0xb1));
    const float peak = _mm256_cvtss_f32(_mm256_castsi256_ps(bits));
    *step = peak / top;
    return _mm256_set1_ps(peak > 1e-30f ? top / peak : 0);
}

// Sixteen values as 16-bit integers, in order.
AVX2_INLINE __m256i round16(const float *values, __m256 factor) {
    const __m256i a = _mm256_cvtps_epi32(_mm256_loadu_ps(values) * factor);
    const __m256i b = _mm256_cvtps_epi32(_mm256_loadu_ps(values + 8) * factor);
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(a, b), 0xd8);
}

// Writes 32 bytes. `sums[h][l]` is what 16-bit lane l of a kernel sees of their half h.
AVX2_INLINE void round32(const float *values, __m256 factor, int8_t *q, int sums[2][2]) {
    __m256i bytes = _mm256_packs_epi16(round16(values, factor), round16(values + 16, factor));
    bytes = _mm256_permute4x64_epi64(bytes, 0xd8);
    store(q, bytes);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0x4e));
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0xb1));
    const int32_t halves[2] = {_mm256_extract_epi32(pairs, 0), _mm256_extract_epi32(pairs, 4)};
    UNROLL for (int h = 0; h < 2; h++) sums[h][0] = (int16_t)halves[h], sums[h][1] = halves[h] >> 16;
}

static AVX2 void quantize_k(const float *values, int count, void *block) {
    act_k *to = block;
    const __m256 factor = choose_step(values, count, 127, &to->d);
    for (int s = 0; s < 8; s++) {
        int sums[2][2];
        round32(values + 32 * s, factor, to->q + 32 * s, sums);
        UNROLL for (int i = 0; i < 4; i++) to->bias6[2 * s + i / 2][i % 2] = -32 * sums[i / 2][i % 2];
        to->sums[s] = sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1];
    }
}

static AVX2 void quantize_32(const float *values, int count, void *block) {
    act_32 *to = block;
    int sums[2][2];
    round32(values, choose_step(values, count, 127, &to->d), to->q, sums);
    UNROLL for (int lane = 0; lane < 2; lane++) {
        to->bias4[lane] = -8 * (sums[0][lane] + sums[1][lane]);
        to->bias5[lane] = -16 * (sums[0][lane] + sums[1][lane]);
    }
}

static AVX2 void quantize_wide(const float *values, int count, void *block) {
    act_wide *to = block;
    const __m256 factor = choose_step(values, count, 32767, &to->d);
    for (int i = 0; i < count; i += 16) store(to->q + i, round16(values + i, factor));
}

static void copy_floats(const float *values, int count, void *block) { memcpy(block, values, count * sizeof(float)); }

const act_format dg_act_float = {32, sizeof(act_float), copy_floats};
const act_format dg_act_k = {256, sizeof(act_k), quantize_k};
const act_format dg_act_32 = {32, sizeof(act_32), quantize_32};
const act_format dg_act_wide = {256, sizeof(act_wide), quantize_wide};
#endif
