// The VNNI body on plain AVX2, with the same results, so that any x86 machine can test it.
#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define REFERENCE
#include "ymm.h"

INLINE ints dot_pairs(ints sums, ints weights, const void *x) {
    return sums + (ints)_mm256_madd_epi16((__m256i)weights, _mm256_set1_epi32(load_i32(x)));
}

INLINE ints dot_bytes(ints sums, ints weights, const void *x) {
    const int8_t *bytes = x;
    const int16_t even[2] = {bytes[0], bytes[2]}, odd[2] = {bytes[1], bytes[3]};
    return dot_pairs(dot_pairs(sums, weights & 0x00ff00ff, even), weights >> 8 & 0x00ff00ff, odd);
}

#include "vnni.h"

const isa dg_vnni_emulated = {"vnni-emulated", has_avx2, LANES, formats, &dg_avx2_floats, &byte_keys};
#endif
