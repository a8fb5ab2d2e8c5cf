// NEON with the dot product extension. `generic/scalar.h` says what each operation computes.
#if defined(__aarch64__)
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#ifdef __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define LANES 4
#define NARROW_SUMS 0
#define BYTE_ZERO 0
#include "../generic/vectors.h"

INLINE ints load_bytes(const void *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load_i32(from))))));
}

INLINE ints load_byte_pairs(const void *from) { return (ints)vmovl_u8(vld1_u8(from)); }

INLINE ints load_shorts(const void *from) { return (ints)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }

INLINE floats load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }

INLINE ints look_up(const int8_t table[16], ints nibbles) {
    return (ints)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)nibbles);
}

INLINE ints gather(const uint32_t *table, const uint8_t *indices, int width) {
    return (ints)(words){table[index_at(indices, width, 0)], table[index_at(indices, width, 1)],
                         table[index_at(indices, width, 2)], table[index_at(indices, width, 3)]};
}

INLINE void load_quads(const char *const *rows, size_t at, ints quads[4]) {
    const int32x4x2_t even = vzipq_s32(load_ints(rows[0] + at), load_ints(rows[2] + at));
    const int32x4x2_t odd = vzipq_s32(load_ints(rows[1] + at), load_ints(rows[3] + at));
    UNROLLED (int i = 0; i < 2; i++)
        quads[2 * i] = vzip1q_s32(even.val[i], odd.val[i]), quads[2 * i + 1] = vzip2q_s32(even.val[i], odd.val[i]);
}

INLINE ints multiply_bytes(bool first, ints sums, ints weights, const void *x) {
    return vdotq_s32(first ? (ints){0} : sums, (int8x16_t)weights, (int8x16_t)broadcast_i32(load_i32(x)));
}

INLINE ints multiply_pairs(bool first, ints sums, ints pairs, const int16_t *x) {
    return vmlal_n_s16(vmlal_n_s16(first ? (ints){0} : sums, vmovn_s32(pairs), x[0]), vshrn_n_s32(pairs, 16), x[1]);
}

INLINE ints add_scaled(ints total, ints sums, ints scales) { return vmlaq_s32(total, sums, scales); }

INLINE ints widen(ints sums) { return sums; }

INLINE floats maximum(floats a, floats b) { return vmaxq_f32(a, b); }

INLINE bool any_above(floats values, float floor) { return vmaxvq_u32(vcgtq_f32(values, broadcast_f32(floor))); }

INLINE void store_four_sums(float *to, const floats v[4]) {
    vst1q_f32(to, vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])));
}

#include "../generic/floats.h"
#include "../generic/formats.h"

static bool supported(void) {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
    return true;
#else
    return false;
#endif
}

static const float_kernels neon_floats = FLOAT_KERNELS(NULL);
const isa dg_neon = {"neon", supported, LANES, formats, &neon_floats, &byte_keys};
#endif
