// Scans of one row of logits.
#include <math.h>

#include "avx2.h"
#include "kernels.h"

#ifdef DG_X86
// The first index from `at` whose run of eight may hold a value above `floor`.
static AVX2 int skip_runs_below(const float *logits, int at, int count, float floor) {
    const __m256 bar = _mm256_set1_ps(floor);
    while (at + 8 <= count && !_mm256_movemask_ps(_mm256_cmp_ps(_mm256_loadu_ps(logits + at), bar, _CMP_GT_OQ))) at += 8;
    return at;
}

static AVX2 float sum_exponentials(const float *logits, int count, float peak) {
    __m256 sums = _mm256_setzero_ps();
    for (int i = 0; i < count; i += 8) sums += exp_negative(_mm256_loadu_ps(logits + i) - peak);
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
}
#endif

static void select_largest(const float *logits, int count, int k, int32_t *indices, float *values) {
    for (int i = 0; i < k; i++) indices[i] = 0, values[i] = -INFINITY;
#ifdef DG_X86
    const bool vectors = dg_cpu_supported();
#endif
    for (int at = 0; at < count;) {
#ifdef DG_X86
        if (vectors) at = skip_runs_below(logits, at, count, values[k - 1]);
#endif
        for (const int end = at + 8 < count ? at + 8 : count; at < end; at++) {
            if (!(logits[at] > values[k - 1])) continue;
            int place = k - 1;
            for (; place > 0 && logits[at] > values[place - 1]; place--)
                indices[place] = indices[place - 1], values[place] = values[place - 1];
            indices[place] = at, values[place] = logits[at];
        }
    }
}

int dg_argmax(const float *logits, int count) {
    int32_t index;
    float value;
    select_largest(logits, count, 1, &index, &value);
    return index;
}

float dg_top_k(const float *logits, int count, int k, int32_t *indices, float *values) {
    select_largest(logits, count, k, indices, values);
    float sum = 0;
    int done = 0;
#ifdef DG_X86
    if (dg_cpu_supported()) sum = sum_exponentials(logits, done = count / 8 * 8, values[0]);
#endif
    for (; done < count; done++) sum += expf(logits[done] - values[0]);
    return values[0] + logf(sum);
}
