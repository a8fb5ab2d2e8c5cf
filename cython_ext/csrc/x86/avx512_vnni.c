// AVX-512 VNNI: Zen 4 and 5, and Xeon from Cascade Lake. Attention stays with AVX2's loops.
#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")))
#define ROWS_AT_ONCE MAX_TILE
#define LANES 16
// On Zen 4, one step straight into L1 streams a quarter less at four rows.
#define PREFETCH_NEAR 1024
#define PREFETCH_FAR 8192
#include "../generic/vectors.h"

INLINE ints load_bytes(const void *from) { return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }

INLINE ints load_byte_pairs(const void *from) { return (ints)_mm512_cvtepu8_epi16(_mm256_loadu_si256(from)); }

INLINE ints load_shorts(const void *from) { return (ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }

INLINE floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE ints look_up(const int8_t table[16], ints nibbles) {
    return (ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)nibbles);
}

// Assembly keeps the rows interleaved, and the broadcast inside the instruction.
#define DOT(instruction)                                                                                        \
    __asm__ volatile(instruction " %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(*(const char(*)[4])x)); \
    return sums

INLINE ints dot_bytes(ints sums, ints weights, const void *x) { DOT("vpdpbusd"); }

INLINE ints dot_pairs(ints sums, ints weights, const void *x) { DOT("vpdpwssd"); }

#include "vnni.h"

// Every CPU with the second has the other parts of AVX-512 that `TARGET` lists.
static bool supported(void) { return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"); }

extern const float_kernels dg_avx2_floats;
const isa dg_avx512_vnni = {"avx512-vnni", supported, LANES, formats, &dg_avx2_floats};
#endif
