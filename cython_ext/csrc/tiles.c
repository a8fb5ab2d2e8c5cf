// The inner loops. Each unpacks eight vectors of weights once, then runs every activation row
// past them, so the cost of unpacking and of reading memory is shared by the rows.
#include "avx2.h"
#include "layout.h"

#ifdef DG_X86
#ifndef PREFETCH_AHEAD
#define PREFETCH_AHEAD 2048
#endif

#define EACH_ROW _Pragma("GCC unroll 4") for (int r = 0; r < n; r++)
// Keeps a sum a chain. Left alone, the compiler makes it a tree and runs out of registers.
#define KEEP(x) __asm__("" : "+x"(x))

AVX2_INLINE void prefetch(const void *at, size_t bytes) {
    UNROLL for (size_t i = 0; i < bytes; i += 64)
        _mm_prefetch((const char *)at + PREFETCH_AHEAD + i, _MM_HINT_T0);
}

// Bits `shift` and up of each byte, moved to bit `to` and masked.
AVX2_INLINE __m256i field(const quad bytes, int shift, int to, int mask) {
    const __m256i x = load(bytes);
    const __m256i moved = shift > to ? _mm256_srli_epi16(x, shift - to) : _mm256_slli_epi16(x, to - shift);
    return _mm256_and_si256(moved, _mm256_set1_epi8((char)mask));
}

// Eight bytes, each in both 16-bit halves of its lane.
AVX2_INLINE __m256i widen_scales(const void *bytes) {
    const __m128i x = _mm_loadl_epi64(bytes);
    return _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(x, x));
}

// `count` vectors of weights times 4 * `count` activations, summed in 16-bit lanes.
AVX2_INLINE __m256i dot_bytes(const __m256i *weights, const int8_t *q, int count) {
    __m256i sum = _mm256_maddubs_epi16(weights[0], spread(q));
    UNROLL for (int i = 1; i < count; i++) {
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights[i], spread(q + 4 * i)));
        KEEP(sum);
    }
    return sum;
}

AVX2_INLINE __m256i add_scaled(__m256i total, __m256i sum, __m256i scales) {
    return _mm256_add_epi32(total, _mm256_madd_epi16(sum, scales));
}

// Q4_K, and Q5_K when `five`.
AVX2_INLINE void tile_k(bool five, const char *block, int64_t columns, const char *const *rows, int n, __m256 *out) {
    const size_t size = five ? sizeof(packed_q5_k) : sizeof(packed_q4_k);
    for (int64_t b = 0; b < columns / 256; b++, block += size) {
        const k_scales *k = (const k_scales *)block;
        const quad *low = five ? ((const packed_q5_k *)block)->low : ((const packed_q4_k *)block)->low;
        const act_k *act[MAX_TILE];
        __m256i total[MAX_TILE];
        EACH_ROW act[r] = (const act_k *)rows[r] + b, total[r] = _mm256_setzero_si256();
        for (int pair = 0; pair < 4; pair++) {
            prefetch(block + pair * size / 4, size / 4);
            UNROLL for (int odd = 0; odd < 2; odd++) {
                const int s = 2 * pair + odd;
                const __m256i scales = widen_scales(k->scales[s]);
                __m256i w[8];
                UNROLL for (int i = 0; i < 8; i++) {
                    w[i] = field(low[8 * pair + i], 4 * odd, 0, 15);
                    if (five) w[i] |= _mm256_slli_epi16(field(((const packed_q5_k *)block)->high[i], s, 0, 1), 4);
                }
                EACH_ROW {
                    const int8_t *q = act[r]->q + 32 * s;
                    total[r] = add_scaled(total[r], dot_bytes(w, q, five ? 4 : 8), scales);
                    if (five) total[r] = add_scaled(total[r], dot_bytes(w + 4, q + 16, 4), scales);
                }
            }
        }
        const __m256 d = load_halves(k->d), dmin = load_halves(k->dmin);
        __m256i mins[4];
        UNROLL for (int i = 0; i < 4; i++) mins[i] = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)k->mins[i]));
        EACH_ROW {
            __m256i offset = _mm256_setzero_si256();
            UNROLL for (int i = 0; i < 4; i++) offset = add_scaled(offset, spread(act[r]->sums + 2 * i), mins[i]);
            const __m256 y = _mm256_fnmadd_ps(dmin, _mm256_cvtepi32_ps(offset), d * _mm256_cvtepi32_ps(total[r]));
            out[r] = _mm256_fmadd_ps(y, _mm256_set1_ps(act[r]->d), out[r]);
        }
    }
}

AVX2_INLINE void tile_q6_k(const packed_q6_k *block, int64_t columns, const char *const *rows, int n, __m256 *out) {
    for (int64_t b = 0; b < columns / 256; b++, block++) {
        const act_k *act[MAX_TILE];
        __m256i total[MAX_TILE];
        EACH_ROW act[r] = (const act_k *)rows[r] + b, total[r] = _mm256_setzero_si256();
        for (int half = 0; half < 2; half++) {
            UNROLL for (int part = 0; part < 4; part++) {
                const int s = 4 * half + part;
                prefetch((const char *)block + s * sizeof *block / 8, sizeof *block / 8);
                const __m256i scales[2] = {widen_scales(block->scales[2 * s]), widen_scales(block->scales[2 * s + 1])};
                __m256i w[8];
                UNROLL for (int i = 0; i < 8; i++)
                    w[i] = field(block->low[16 * half + 8 * (part % 2) + i], 4 * (part / 2), 0, 15)
                         | field(block->high[8 * half + i], 2 * part, 4, 0x30);
                EACH_ROW UNROLL for (int h = 0; h < 2; h++) {
                    const __m256i sum = dot_bytes(w + 4 * h, act[r]->q + 32 * s + 16 * h, 4);
                    total[r] = add_scaled(total[r], _mm256_add_epi16(sum, spread(act[r]->bias6[2 * s + h])), scales[h]);
                }
            }
        }
        const __m256 d = load_halves(block->d);
        EACH_ROW out[r] = _mm256_fmadd_ps(d * _mm256_cvtepi32_ps(total[r]), _mm256_set1_ps(act[r]->d), out[r]);
    }
}

// Q4_0, and Q5_0 when `five`.
AVX2_INLINE void tile_32(bool five, const char *block, int64_t columns, const char *const *rows, int n, __m256 *out) {
    const size_t size = five ? sizeof(packed_q5_0) : sizeof(packed_q4_0);
    for (int64_t b = 0; b < columns / 32; b++, block += size) {
        prefetch(block, size);
        const quad *low = five ? ((const packed_q5_0 *)block)->low : ((const packed_q4_0 *)block)->low;
        const __m256 d = load_halves(block);
        __m256i w[8];
        UNROLL for (int i = 0; i < 8; i++) {
            w[i] = field(low[i % 4], 4 * (i / 4), 0, 15);
            if (five) w[i] |= field(((const packed_q5_0 *)block)->high, i, 4, 0x10);
        }
        EACH_ROW {
            const act_32 *act = (const act_32 *)rows[r] + b;
            const __m256i sum = _mm256_add_epi16(dot_bytes(w, act->q, 8), spread(five ? act->bias5 : act->bias4));
            const __m256 y = _mm256_cvtepi32_ps(_mm256_madd_epi16(sum, _mm256_set1_epi16(1)));
            out[r] = _mm256_fmadd_ps(y, d * act->d, out[r]);
        }
    }
}

AVX2_INLINE void tile_q8_0(const packed_q8_0 *block, int64_t columns, const char *const *rows, int n, __m256 *out) {
    for (int64_t b = 0; b * 256 < columns; b++) {
        const int count = columns - b * 256 < 256 ? (int)(columns - b * 256) : 256;
        const act_wide *act[MAX_TILE];
        __m256 total[MAX_TILE];
        EACH_ROW act[r] = (const act_wide *)rows[r] + b, total[r] = _mm256_setzero_ps();
        for (int at = 0; at < count; at += 32, block++) {
            prefetch(block, sizeof *block);
            const __m256 d = load_halves(block->d);
            UNROLL for (int half = 0; half < 2; half++) {
                __m256i w[8];
                UNROLL for (int i = 0; i < 4; i++) {
                    const __m256i x = load(block->q[4 * half + i]);
                    w[2 * i] = _mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8);
                    w[2 * i + 1] = _mm256_srai_epi16(x, 8);
                }
                EACH_ROW {
                    const int16_t *q = act[r]->q + at + 16 * half;
                    __m256i sum = _mm256_madd_epi16(w[0], spread(q));
                    UNROLL for (int i = 1; i < 8; i++) {
                        sum = add_scaled(sum, w[i], spread(q + 2 * i));
                        KEEP(sum);
                    }
                    total[r] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sum), d, total[r]);
                }
            }
        }
        EACH_ROW out[r] = _mm256_fmadd_ps(total[r], _mm256_set1_ps(act[r]->d), out[r]);
    }
}

AVX2_INLINE void tile_float(enum ggml_type type, const char *block, int64_t columns, const char *const *rows, int n, __m256 *out) {
    const size_t size = type == GGML_TYPE_F32 ? sizeof(packed_f32) : sizeof(packed_half);
    for (int64_t at = 0; at < columns; at += 8, block += size) {
        prefetch(block, size);
        __m256 w[8];
        UNROLL for (int i = 0; i < 8; i++) {
            const void *from = block + i * size / 8;
            w[i] = type == GGML_TYPE_F32 ? _mm256_loadu_ps(from)
                 : type == GGML_TYPE_F16 ? load_halves(from)
                 : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16));
        }
        EACH_ROW {
            const float *x = (const float *)rows[r] + at;
            __m256 sum = w[0] * x[0];
            UNROLL for (int i = 1; i < 8; i++) sum = _mm256_fmadd_ps(w[i], _mm256_set1_ps(x[i]), sum);
            out[r] += sum;
        }
    }
}

// A constant row count keeps the sums in registers; past four rows they live in L1 anyway.
#define RUN(tile, count, ...)                                                      \
    {                                                                              \
        __m256 sums[MAX_TILE];                                                     \
        for (int r = 0; r < count; r++) sums[r] = _mm256_setzero_ps();             \
        tile(__VA_ARGS__, columns, rows, count, sums);                             \
        for (int r = 0; r < count; r++) _mm256_storeu_ps(out[r], sums[r]);         \
        return;                                                                    \
    }
#define DEFINE_TILE(name, tile, ...)                                                                           \
    AVX2 void name(const void *group, int64_t columns, const char *const *rows, int n, float (*out)[GROUP]) {  \
        switch (n) {                                                                                           \
            case 1: RUN(tile, 1, __VA_ARGS__)                                                                  \
            case 2: RUN(tile, 2, __VA_ARGS__)                                                                  \
            case 3: RUN(tile, 3, __VA_ARGS__)                                                                  \
            case 4: RUN(tile, 4, __VA_ARGS__)                                                                  \
            default: RUN(tile, n, __VA_ARGS__)                                                                 \
        }                                                                                                      \
    }

DEFINE_TILE(dg_tile_q4_k, tile_k, false, group)
DEFINE_TILE(dg_tile_q5_k, tile_k, true, group)
DEFINE_TILE(dg_tile_q6_k, tile_q6_k, group)
DEFINE_TILE(dg_tile_q4_0, tile_32, false, group)
DEFINE_TILE(dg_tile_q5_0, tile_32, true, group)
DEFINE_TILE(dg_tile_q8_0, tile_q8_0, group)
DEFINE_TILE(dg_tile_f32, tile_float, GGML_TYPE_F32, group)
DEFINE_TILE(dg_tile_f16, tile_float, GGML_TYPE_F16, group)
DEFINE_TILE(dg_tile_bf16, tile_float, GGML_TYPE_BF16, group)
#endif
