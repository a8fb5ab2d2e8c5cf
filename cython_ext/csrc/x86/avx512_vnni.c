// AVX-512 VNNI: Xeon from Cascade Lake. Zen 4 and 5 add bf16 products for attention.
#if defined(__x86_64__)
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni"
#define TARGET __attribute__((target(FEATURES)))
#include "zmm.h"

// Assembly keeps the rows interleaved, and the broadcast inside the instruction.
#define DOT(instruction)                                                                                          \
    __asm__ volatile(instruction " %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(*(const char (*)[4])x)); \
    return sums

INLINE ints dot_bytes(ints sums, ints weights, const void *x) { DOT("vpdpbusd"); }

INLINE ints dot_pairs(ints sums, ints weights, const void *x) { DOT("vpdpwssd"); }

#include "vnni.h"

#include "bf16_values.h"

static bool supported(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

const isa dg_avx512_vnni = {"avx512-vnni", supported, LANES, formats, &dg_avx512_floats, &byte_keys};

// On AMD's cores these products take half the time of float ones. Intel's have not been measured.
static bool has_fast_bf16(void) {
    return supported() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd") && adds_in_order();
}

static const byte_kernels with_values = {&activations_q8_0, pack_keys, score_packed_keys, pack_values,
                                         accumulate_packed_values};
const isa dg_avx512_bf16 = {"avx512-bf16", has_fast_bf16, LANES, formats, &dg_avx512_floats, &with_values};
#endif
