// Table lookups by loads and blends. The gather instruction is no faster on AMD, and many times
// slower on the Intel CPUs whose microcode guards against Downfall.
#pragma once
#include <immintrin.h>

INLINE __m256i gather_eight(const uint32_t *table, const uint8_t *indices, int width) {
#define ENTRY(lane) _mm256_castps_si256(_mm256_broadcast_ss((const float *)table + index_at(indices, width, lane)))
#define PAIR(lane) _mm256_blend_epi32(ENTRY(lane), ENTRY(lane + 1), 0xaa)
    return _mm256_blend_epi32(_mm256_blend_epi32(PAIR(0), PAIR(2), 0xcc), _mm256_blend_epi32(PAIR(4), PAIR(6), 0xcc),
                              0xf0);
#undef PAIR
#undef ENTRY
}
