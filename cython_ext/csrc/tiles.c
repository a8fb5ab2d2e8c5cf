// The inner loops. Each unpacks a vector of weights once and runs every activation row past it,
// so the rows share the cost of unpacking and of reading memory.
#include "avx2.h"
#include "layout.h"

#ifdef DG_X86
#ifndef PREFETCH_AHEAD
#define PREFETCH_AHEAD 2048
#endif

#define EACH_ROW UNROLL for (int r = 0; r < n; r++)
#define NO_UNROLL _Pragma("GCC unroll 1")

// sums[r] = weights * four bytes of row r, or += unless `first`. It is assembly because the order
// matters: with the rows interleaved, no addition waits for the one before it. Compilers regroup
// the sums by row instead, which is a quarter slower.
#define MULTIPLY_ROWS(multiply, add, first, sums, weights, row_bytes)                              \
    EACH_ROW {                                                                                     \
        __m256i x = spread(row_bytes);                                                             \
        if (first) __asm__ volatile(multiply " %2, %1, %0" : "=x"(sums[r]) : "x"(weights), "x"(x)); \
        else __asm__ volatile(multiply " %1, %2, %1; " add " %1, %0, %0" : "+x"(sums[r]), "+&x"(x) : "x"(weights)); \
    }
#define MULTIPLY_BYTES(...) MULTIPLY_ROWS("vpmaddubsw", "vpaddw", __VA_ARGS__)
#define MULTIPLY_WORDS(...) MULTIPLY_ROWS("vpmaddwd", "vpaddd", __VA_ARGS__)

AVX2_INLINE void prefetch(const void *at, size_t bytes) {
    UNROLL for (size_t i = 0; i < bytes; i += 64) _mm_prefetch((const char *)at + PREFETCH_AHEAD + i, _MM_HINT_T0);
}

// Bits `from` and up of each byte, moved to bit `to` and masked.
AVX2_INLINE __m256i field(const quad bytes, int from, int to, int mask) {
    const __m256i x = load(bytes);
    const __m256i moved = from > to ? _mm256_srli_epi16(x, from - to) : _mm256_slli_epi16(x, to - from);
    return moved & _mm256_set1_epi8((char)mask);
}

// Eight bytes, each in both 16-bit halves of its lane.
AVX2_INLINE __m256i widen_scales(const void *bytes) {
    const __m128i x = _mm_loadl_epi64(bytes);
    return _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(x, x));
}

AVX2_INLINE __m256i add_scaled(__m256i total, __m256i sum, __m256i scales) {
    return _mm256_add_epi32(total, _mm256_madd_epi16(sum, scales));
}

// Past four rows the totals stay in memory, which leaves the registers to the inner sums.
#define PARK(total) if (n > 4) __asm__ volatile("" : "+m"(total))

// Q4_K, and Q5_K when `five`. Sixteen bits hold 16 products of Q4_K's, but only 8 of Q5_K's.
AVX2_INLINE void tile_k(bool five, const char *block, int64_t columns, const act_k *act, int n, __m256 *out) {
    const size_t size = five ? sizeof(packed_q5_k) : sizeof(packed_q4_k);
    const int run = five ? 4 : 8;
    for (; columns > 0; columns -= 256, block += size, act += n) {
        const k_scales *k = (const k_scales *)block;
        const quad *low = five ? ((const packed_q5_k *)block)->low : ((const packed_q4_k *)block)->low;
        __m256i total[MAX_TILE], sums[MAX_TILE];
        EACH_ROW total[r] = _mm256_setzero_si256();
        NO_UNROLL for (int pair = 0; pair < 4; pair++) {
            prefetch(block + pair * size / 4, size / 4);
            UNROLL for (int step = 0; step < 16; step++) {
                const int odd = step / 8, i = step % 8, s = 2 * pair + odd;
                __m256i w = field(low[8 * pair + i], 4 * odd, 0, 15);
                if (five) w |= field(((const packed_q5_k *)block)->high[2 * pair + i / 4], 4 * odd + i % 4, 4, 0x10);
                MULTIPLY_BYTES(i % run == 0, sums, w, act[r].q + 32 * s + 4 * i)
                if (i % run != run - 1) continue;
                const __m256i scales = widen_scales(k->scales[s]);
                EACH_ROW {
                    total[r] = add_scaled(total[r], sums[r], scales);
                    PARK(total[r]);
                }
            }
        }
        const __m256 d = load_halves(k->d), dmin = load_halves(k->dmin);
        UNROLL for (int i = 0; i < 4; i++) {
            const __m256i mins = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)k->mins[i]));
            MULTIPLY_WORDS(i == 0, sums, mins, act[r].sums + 2 * i)
        }
        EACH_ROW {
            const __m256 y = _mm256_fnmadd_ps(dmin, _mm256_cvtepi32_ps(sums[r]), d * _mm256_cvtepi32_ps(total[r]));
            out[r] = _mm256_fmadd_ps(y, _mm256_set1_ps(act[r].d), out[r]);
        }
    }
}

AVX2_INLINE void tile_q6_k(const packed_q6_k *block, int64_t columns, const act_k *act, int n, __m256 *out) {
    for (; columns > 0; columns -= 256, block++, act += n) {
        __m256i total[MAX_TILE], sums[MAX_TILE];
        EACH_ROW total[r] = _mm256_setzero_si256();
        NO_UNROLL for (int part = 0; part < 4; part++) {
            prefetch((const char *)block + part * sizeof *block / 4, sizeof *block / 4);
            UNROLL for (int j = 0; j < 4; j++) {
                const int s = 4 * part + j;
                const quad *bytes = block->q + 3 * s;
                EACH_ROW sums[r] = spread(act[r].bias6[s]);
                UNROLL for (int i = 0; i < 4; i++) {
                    __m256i w;
                    if (i < 3) w = field(bytes[i], 0, 0, 0x3f);
                    else w = field(bytes[0], 6, 0, 0x03) | field(bytes[1], 6, 2, 0x0c) | field(bytes[2], 6, 4, 0x30);
                    MULTIPLY_BYTES(false, sums, w, act[r].q + 16 * s + 4 * i)
                }
                const __m256i scales = widen_scales(block->scales[s]);
                EACH_ROW {
                    total[r] = add_scaled(total[r], sums[r], scales);
                    PARK(total[r]);
                }
            }
        }
        const __m256 d = load_halves(block->d);
        EACH_ROW out[r] = _mm256_fmadd_ps(d * _mm256_cvtepi32_ps(total[r]), _mm256_set1_ps(act[r].d), out[r]);
    }
}

// Q4_0, and Q5_0 when `five`.
AVX2_INLINE void tile_32(bool five, const char *block, int64_t columns, const act_32 *act, int n, __m256 *out) {
    const size_t size = five ? sizeof(packed_q5_0) : sizeof(packed_q4_0);
    for (; columns > 0; columns -= 32, block += size, act += n) {
        prefetch(block, size);
        const quad *low = five ? ((const packed_q5_0 *)block)->low : ((const packed_q4_0 *)block)->low;
        __m256i sums[MAX_TILE];
        EACH_ROW sums[r] = spread(five ? act[r].bias5 : act[r].bias4);
        UNROLL for (int i = 0; i < 8; i++) {
            __m256i w = field(low[i % 4], 4 * (i / 4), 0, 15);
            if (five) w |= field(((const packed_q5_0 *)block)->high, i, 4, 0x10);
            MULTIPLY_BYTES(false, sums, w, act[r].q + 4 * i)
        }
        const __m256 d = load_halves(block);
        EACH_ROW {
            const __m256 y = _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[r], _mm256_set1_epi16(1)));
            out[r] = _mm256_fmadd_ps(y, d * act[r].d, out[r]);
            PARK(out[r]);
        }
    }
}

AVX2_INLINE void tile_q8_0(const packed_q8_0 *block, int64_t columns, const act_wide *act, int n, __m256 *out) {
    for (; columns > 0; columns -= 256, act += n) {
        __m256 total[MAX_TILE];
        EACH_ROW total[r] = _mm256_setzero_ps();
        const int count = columns < 256 ? (int)columns : 256;
        NO_UNROLL for (int at = 0; at < count; at += 32, block++) {
            prefetch(block, sizeof *block);
            __m256i sums[MAX_TILE];
            UNROLL for (int i = 0; i < 16; i++) {
                const __m256i w = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)block->q[i]));
                MULTIPLY_WORDS(i == 0, sums, w, act[r].q + at + 2 * i)
            }
            const __m256 d = load_halves(block->d);
            EACH_ROW {
                total[r] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[r]), d, total[r]);
                PARK(total[r]);
            }
        }
        EACH_ROW out[r] = _mm256_fmadd_ps(total[r], _mm256_set1_ps(act[r].d), out[r]);
    }
}

AVX2_INLINE void tile_float(enum ggml_type type, const char *block, int64_t columns, const act_float *act, int n, __m256 *out) {
    const size_t size = type == GGML_TYPE_F32 ? sizeof(packed_f32) : sizeof(packed_half);
    for (; columns > 0; columns -= 32, act += n) {
        __m256 sums[MAX_TILE];
        EACH_ROW sums[r] = _mm256_setzero_ps();
        const int count = columns < 32 ? (int)columns : 32;
        NO_UNROLL for (int at = 0; at < count; at += 8, block += size) {
            prefetch(block, size);
            UNROLL for (int i = 0; i < 8; i++) {
                const void *from = block + i * size / 8;
                const __m256 w = type == GGML_TYPE_F32 ? _mm256_loadu_ps(from)
                    : type == GGML_TYPE_F16 ? load_halves(from)
                    : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16));
                EACH_ROW sums[r] = _mm256_fmadd_ps(w, _mm256_set1_ps(act[r].x[at + i]), sums[r]);
            }
        }
        EACH_ROW out[r] += sums[r];
    }
}

// Each row count gets its own copy of the loop, with its sums in registers.
#define CASE(count, tile, ...)                                                 \
    case count: {                                                              \
        __m256 sums[count];                                                    \
        UNROLL for (int r = 0; r < count; r++) sums[r] = _mm256_setzero_ps();  \
        tile(__VA_ARGS__, columns, activations, count, sums);                  \
        UNROLL for (int r = 0; r < count; r++) _mm256_storeu_ps(out[r], sums[r]); \
        break;                                                                 \
    }
#define DEFINE_TILE(name, ...)                                                                               \
    AVX2 void name(const void *group, int64_t columns, const void *activations, int n, float (*out)[GROUP]) { \
        switch (n) {                                                                                         \
            CASE(1, __VA_ARGS__) CASE(2, __VA_ARGS__) CASE(3, __VA_ARGS__) CASE(4, __VA_ARGS__)              \
            CASE(5, __VA_ARGS__) CASE(6, __VA_ARGS__) CASE(7, __VA_ARGS__) CASE(8, __VA_ARGS__)              \
        }                                                                                                    \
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
