// The second sweep over a Q8_0 cache, with values and weights rounded to bf16.
//
// That rounding is a fifth of the cache's own. vdpbf16ps takes two cells at once, and computes just
// what two fused multiply-adds would, the high halves first. So the sums keep the order of the text.
#pragma once

#define BF16 static __attribute__((target(FEATURES ",avx512bf16")))
#define INLINE_BF16 BF16 inline __attribute__((always_inline))

// The manuals promise that order and a rounding after each product, and exactness rests on both.
BF16 bool adds_in_order(void) {
    enum { ONE = 0x3f80, MINUS_ONE = 0xbf80, HALF_AN_ULP = 0x3380, TINY = 0x3080 };
    ints pairs = (ints)(words){HALF_AN_ULP * 0x10001u, MINUS_ONE * 0x10000u + TINY};
    HOLD(pairs);
    const floats sums = _mm512_dpbf16_ps(broadcast_f32(1), (__m512bh)pairs, (__m512bh)broadcast_i32(ONE * 0x10001));
    return sums[0] == 1 && sums[1] == 0x1p-30f;
}

// Two cells to a row, with each value of the first above that of the second.
BF16 void pack_values(const cell_block *block, void *packed) {
    const __m512i pairs = (__m512i)((ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000);
    const int cells = block->cells, bytes = block->size / 32 * 34;
    __m512i *to = packed;
    for (int c = 0; c < cells; c += 2) {
        const char *first = block->rows[c], *second = block->rows[c + 1];
        for (int at = 0; at < bytes; at += 34) {
            const floats d0 = _mm512_cvtph_ps(_mm256_broadcastw_epi16(_mm_loadu_si16(first + at)));
            const floats d1 = _mm512_cvtph_ps(_mm256_broadcastw_epi16(_mm_loadu_si16(second + at)));
            UNROLLED (int half = at + 2; half < at + 34; half += LANES) {
                const floats a = to_floats(load_bytes(first + half)) * d0,
                             b = to_floats(load_bytes(second + half)) * d1;
                _mm512_storeu_si512(to++, _mm512_permutexvar_epi16(pairs, (__m512i)_mm512_cvtne2ps_pbh(a, b)));
            }
        }
    }
}

// e^x for x <= 0, within 1e-4, which bf16 cannot show. It is 0 below 2^-60, since the instruction
// drops denormals only between pairs, and so no product may be one.
INLINE_BF16 floats rough_exp(floats x) {
    const floats power = x * 1.44269504f, part = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    floats y = multiply_add(part, broadcast_f32(0.07706704f), broadcast_f32(0.22764499f));
    y = multiply_add(multiply_add(y, part, broadcast_f32(0.69511679f)), part, broadcast_f32(1));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(power, broadcast_f32(-60), _CMP_NLT_UQ), y, power);
}

// As `weigh`, but into pairs.
INLINE_BF16 void weigh_pairs(const cell_block *block, const float *scores, softmax *state, float *pairs) {
    const float peak = state->peaks[0];
    longs sums = (longs)load_ints(state->sums);
    for (int c = 0, cells = block->cells; c < cells; c += 2 * LANES) {
        const floats low = rough_exp(load_floats(scores + c) - peak);
        const floats high = c + LANES < cells ? rough_exp(load_floats(scores + c + LANES) - peak) : (floats){0};
        store_floats(pairs + c / 2, (floats)_mm512_rol_epi32((__m512i)_mm512_cvtne2ps_pbh(high, low), 16));
        const longs fixed =
            (longs)((words)_mm512_cvtps_epi32(low * WEIGHT_UNIT) + (words)_mm512_cvtps_epi32(high * WEIGHT_UNIT));
        sums += (fixed >> 32) + (fixed & UINT32_MAX);
    }
    store_floats(state->sums, (floats)sums);
}

// Into `vectors` vectors of each of `n` queries' outputs.
INLINE_BF16 void accumulate_pairs(int n, int vectors, const cell_block *block, const float *values, float *out,
                                  float weights[][MAX_CELLS / 2], fetcher *f) {
    const size_t size = block->size;
    floats sums[4][4];
    EACH_ROW (r)
        UNROLLED (int j = 0; j < vectors; j++) sums[r][j] = load_floats(out + r * size + LANES * j);
    begin_part(f);
    for (int first = 0, count = block->cells / 2; first < count; first += 2) {
        fetch_one(f);
        UNROLLED (int pair = first; pair < first + 2; pair++, values += size)
            UNROLLED (int j = 0; j < vectors; j++) {
                floats value = load_floats(values + LANES * j);
                HOLD(value);
                EACH_ROW (r)
                    sums[r][j] = _mm512_dpbf16_ps(sums[r][j], (__m512bh)value,
                                                  (__m512bh)broadcast_i32(load_i32(weights[r] + pair)));
            }
    }
    EACH_ROW (r)
        UNROLLED (int j = 0; j < vectors; j++) store_floats(out + r * size + LANES * j, sums[r][j]);
}

INLINE_BF16 void accumulate_rows(int n, const cell_block *block, const float *values, float *out,
                                 float weights[][MAX_CELLS / 2], fetcher *f) {
    int d = 0;
    for (; d + 4 * LANES <= block->size; d += 4 * LANES) accumulate_pairs(n, 4, block, values + d, out + d, weights, f);
    if (d < block->size) accumulate_pairs(n, 2, block, values + d, out + d, weights, f);
}

BF16 void accumulate_packed_values(const cell_block *block, const void *values, float *out, const float *scores,
                                   softmax *state) {
    _Alignas(64) float weights[MAX_QUERIES][MAX_CELLS / 2];
    for (int i = 0; i < block->queries; i++)
        weigh_pairs(block, scores + i * score_stride(block), state + i, weights[i]);
    fetcher f = fetch_over(block, (block->queries + 3) / 4 * ((block->size + 4 * LANES - 1) / (4 * LANES)));
    for (int i = 0; i < block->queries; i += 4) {
        const int left = block->queries - i;
        float *own = out + i * block->size;
        if (left >= 4) accumulate_rows(4, block, values, own, weights + i, &f);
        else if (left == 3) accumulate_rows(3, block, values, own, weights + i, &f);
        else if (left == 2) accumulate_rows(2, block, values, own, weights + i, &f);
        else accumulate_rows(1, block, values, own, weights + i, &f);
    }
    begin_part(&f);
}
