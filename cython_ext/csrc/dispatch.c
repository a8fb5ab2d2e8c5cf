// The instruction sets of this build, and the kernels that need no choice of one.
#include <math.h>

#include "isa.h"
#include "kernels.h"

extern const isa dg_avx512_bf16, dg_avx512_vnni, dg_avx512, dg_avx_vnni, dg_avx2, dg_vnni_emulated, dg_neon, dg_generic;

static const isa *const sets[] = {
#if defined(__x86_64__)
    &dg_avx512_bf16, &dg_avx512_vnni,
#if __has_include(<avxvnniintrin.h>)
    &dg_avx_vnni,
#endif
    &dg_avx512,      &dg_avx2,        &dg_vnni_emulated,
#elif defined(__aarch64__)
    &dg_neon,
#endif
    &dg_generic,
};

const isa *dg_isa_at(int index) {
    for (size_t i = 0; i < sizeof sets / sizeof *sets; i++)
        if (sets[i]->supported() && index-- == 0) return sets[i];
    return NULL;
}

const char *dg_isa_name(int index) {
    const isa *set = dg_isa_at(index);
    return set ? set->name : NULL;
}

bool dg_packs(enum ggml_type type) { return format_of(&dg_generic, type); }

static void plain_select_largest(const float *logits, int count, int k, int32_t *indices, float *values) {
    for (int i = 0; i < k; i++) indices[i] = 0, values[i] = -INFINITY;
    for (int at = 0; at < count; at++)
        if (logits[at] > values[k - 1]) insert_largest(at, logits[at], k, indices, values);
}

static float plain_sum_exponentials(const float *logits, int count, float peak) {
    double sum = 0;
    for (int at = 0; at < count; at++) sum += expf(logits[at] - peak);
    return sum;
}

static const float_kernels plain = {.select_largest = plain_select_largest, .sum_exponentials = plain_sum_exponentials};

static const float_kernels *scans_of(int set) { return set < 0 ? &plain : dg_isa_at(set)->floats; }

int dg_argmax(int set, const float *logits, int count) {
    int32_t index;
    float value;
    scans_of(set)->select_largest(logits, count, 1, &index, &value);
    return index;
}

float dg_top_k(int set, const float *logits, int count, int k, int32_t *indices, float *values) {
    const float_kernels *scans = scans_of(set);
    scans->select_largest(logits, count, k, indices, values);
    return values[0] + logf(scans->sum_exponentials(logits, count, values[0]));
}
