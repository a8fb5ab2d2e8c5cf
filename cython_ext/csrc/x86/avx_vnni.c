// AVX-VNNI: Intel Core from the 12th generation. Older compilers do not know it.
#if defined(__x86_64__) && __has_include(<avxvnniintrin.h>)
#include <cpuid.h>

#define TARGET __attribute__((target("avx2,fma,f16c,avxvnni")))
#include "ymm.h"

#define DOT(instruction)                                               \
    __asm__ volatile("%{vex%} " instruction " %2, %1, %0"              \
                     : "+x"(sums)                                      \
                     : "x"(weights), "x"(broadcast_i32(load_i32(x)))); \
    return sums

INLINE ints dot_bytes(ints sums, ints weights, const void *x) { DOT("vpdpbusd"); }

INLINE ints dot_pairs(ints sums, ints weights, const void *x) { DOT("vpdpwssd"); }

#include "vnni.h"

// Asked once, since `cpuid` is slow in a virtual machine.
static bool has_avx_vnni;

__attribute__((constructor)) static void detect(void) {
    unsigned features, unused;
    has_avx_vnni = __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;
}

static bool supported(void) { return has_avx2() && has_avx_vnni; }

const isa dg_avx_vnni = {"avx-vnni", supported, LANES, formats, &dg_avx2_floats, &byte_keys};
#endif
