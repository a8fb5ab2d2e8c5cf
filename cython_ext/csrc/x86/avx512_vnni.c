// AVX-512 VNNI: Zen 4 and 5, and Xeon from Cascade Lake.
#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")))
#include "zmm.h"

// Assembly keeps the rows interleaved, and the broadcast inside the instruction.
#define DOT(instruction)                                                                                          \
    __asm__ volatile(instruction " %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(*(const char (*)[4])x)); \
    return sums

INLINE ints dot_bytes(ints sums, ints weights, const void *x) { DOT("vpdpbusd"); }

INLINE ints dot_pairs(ints sums, ints weights, const void *x) { DOT("vpdpwssd"); }

#include "vnni.h"

static bool supported(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

const isa dg_avx512_vnni = {"avx512-vnni", supported, LANES, formats, &dg_avx512_floats};
#endif
