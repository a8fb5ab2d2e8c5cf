// The inner loops of a matrix product. Each unpacks a vector of weights once and runs every
// activation row past it, so the rows share the cost of unpacking and of reading memory.
//
// LANES weight rows form a group. A `quad` holds four consecutive bytes of each, so a lane owns one
// output row and nothing is summed across lanes:
//
//     | row 0: b0 b1 b2 b3 | row 1: b0 b1 b2 b3 | ... |
//
// Integer sums are exact, and the floats after them have one order.
#pragma once
#include "activations.h"

typedef uint8_t quad[4 * LANES];

// How many bytes ahead weights are fetched into L1 and, unless 0, into L2 before that.
#ifndef PREFETCH_NEAR
#define PREFETCH_NEAR 2048
#define PREFETCH_FAR 0
#endif

#define EACH_ROW(r) UNROLLED (int r = 0; r < n; r++)
#define EACH_BYTE 0x01010101u

// Where registers are few, the totals stay in memory past four rows and leave them to the sums.
#ifdef FEW_REGISTERS
#define PARK(total) \
    if (n > 4) __asm__ volatile("" : "+m"(total))
#else
#define PARK(total)
#endif

// ---- For packers

INLINE uint32_t word_at(const uint8_t *bytes, int index) { return (uint32_t)load_i32(bytes + 4 * index); }

// Four bits, each to the bottom of a byte.
INLINE uint32_t bits_to_bytes(uint32_t bits) { return (bits & 15) * 0x00204081 & EACH_BYTE; }

INLINE void interleave(const void *bytes, int quads, int row, quad *to) {
    for (int i = 0; i < quads; i++) memcpy(&to[i][4 * row], (const char *)bytes + 4 * i, 4);
}

// Of `count` words of four weights, store `bits` bits from bit `from` of each weight. Each byte of a
// quad then holds those of 8 / `bits` consecutive words, the first in its lowest bits.
INLINE void pack_plane(const uint32_t *weights, int count, int from, int bits, int row, quad *to) {
    const int fields = 8 / bits;
    for (int i = 0; i < count / fields; i++) {
        uint32_t word = 0;
        UNROLLED (int f = 0; f < fields; f++)
            word |= (weights[i * fields + f] >> from & ((1u << bits) - 1) * EACH_BYTE) << f * bits;
        memcpy(&to[i][4 * row], &word, 4);
    }
}

// ---- For unpackers

// `bits` bits from bit `from` of each byte, moved to bit `to`.
INLINE ints field(const quad bytes, int from, int bits, int to) {
    const words x = (words)load_ints(bytes);
    return (ints)((from > to ? x >> (from - to) : x << (to - from)) & (((1u << bits) - 1) << to) * EACH_BYTE);
}

// Word `index` of a plane, moved to bit `to`.
INLINE ints plane(const quad *quads, int bits, int index, int to) {
    return field(quads[index / (8 / bits)], index % (8 / bits) * bits, bits, to);
}

INLINE void prefetch(const char *at, size_t bytes) {
    UNROLLED (size_t i = 0; i < bytes; i += 64) {
        if (PREFETCH_FAR) __builtin_prefetch(at + PREFETCH_FAR + i, 0, 2);
        __builtin_prefetch(at + PREFETCH_NEAR + i);
    }
}

// Each lane's magnitude of a float with four bits of exponent and three of fraction, negated.
INLINE floats negative_e4m3(ints bytes) {
    const floats normal = (floats)((words)((bytes & 127) << 20) + (376u << 23));
    // The other is the larger only where the exponent is 0, and there it is the right one.
    return maximum(normal, multiply_add(normal, broadcast_f32(2), broadcast_f32(0x1p-6f)));
}

INLINE floats leading_halves(const void *block) { return load_halves(block); }

// ---- Blocks of 256 weights: d * scale * weight - dmin * min, with a scale and a min for each sub-block

typedef struct {
    quantisation kind;
    size_t size;
    floats (*d)(const void *block);
    // Quad `i` of the 16 in quarter `part`.
    ints (*weights)(const void *block, int part, int i);
    // Those of sub-block `s` of that quarter.
    ints (*scales)(const void *block, int part, int s);
    // Those of sub-blocks 2i and 2i + 1, as 16-bit halves. NULL for a type without any.
    ints (*mins)(const void *block, int i);
    // Its blocks are in the cache already.
    bool cached;
} block_256;

// A block with mins starts with `d` and then `dmin` for each row.
INLINE void tile_256(block_256 type, const char *block, int64_t columns, const char *acts, int stride, int n,
                     floats *out) {
    const quantisation kind = type.kind;
    const int quads = kind.sub / 4;
#define ACT ((const act_256 *)(acts + r * ACT_SIZE(256, false)))
    for (; columns > 0; columns -= 256, block += type.size, acts += stride * ACT_SIZE(256, false)) {
        ints total[MAX_TILE], sums[MAX_TILE];
        EACH_ROW (r) total[r] = sums[r] = (ints){0};
        ROLLED (int part = 0; part < 4; part++) {
            if (!type.cached) prefetch(block + part * type.size / 4, type.size / 4);
            UNROLLED (int i = 0; i < 16; i++) {
                const bool first = i % quads == 0;
                if (first && kind.zero)
                    EACH_ROW (r) sums[r] = broadcast_i32(ACT->bias[(16 * part + i) / quads]);
                const ints weights = type.weights(block, part, i);
                EACH_ROW (r)
                    sums[r] = multiply_bytes(first && !kind.zero, sums[r], weights, ACT->q + 64 * part + 4 * i);
                if (i % quads != quads - 1) continue;
                const ints scales = type.scales(block, part, i / quads);
                EACH_ROW (r) {
                    total[r] = add_scaled(total[r], sums[r], scales);
                    PARK(total[r]);
                }
            }
        }
        if (type.mins)
            UNROLLED (int i = 0; i < 128 / kind.sub; i++) {
                const ints mins = type.mins(block, i);
                EACH_ROW (r) sums[r] = multiply_pairs(i == 0, sums[r], mins, ACT->sums + 2 * i);
            }
        const floats d = type.d(block);
        EACH_ROW (r) {
            floats y = d * to_floats(total[r]);
            if (type.mins) y = multiply_add(-load_halves(block + 2 * LANES), to_floats(sums[r]), y);
            out[r] = multiply_add(y, broadcast_f32(ACT->d), out[r]);
        }
    }
#undef ACT
}

// ---- Shorter blocks, against activations in blocks of 32: d * weight + offset

typedef struct {
    quantisation kind;
    size_t size;
    int length;
    // That of sub-block `s`.
    floats (*d)(const void *block, int s);
    // Quad `i` of the block.
    ints (*weights)(const void *block, int i);
    // NULL for a type without one.
    floats (*offset)(const void *block);
    // Its blocks are in the cache already.
    bool cached;
} block_32;

INLINE floats leading_d(const void *block, int s) { return load_halves(block); }

INLINE void tile_32(block_32 type, const char *block, int64_t columns, const char *acts, int stride, int n,
                    floats *out) {
    const quantisation kind = type.kind;
    const int subs = 32 / kind.sub, quads = kind.sub / 4;
#define ACT ((const act_32 *)(acts + r * ACT_SIZE(32, kind.wide)))
    for (; columns > 0; columns -= type.length, block += type.size) {
        if (!type.cached) prefetch(block, type.size);
        UNROLLED (int s = 0; s < type.length / kind.sub; s++) {
            ints sums[MAX_TILE];
            EACH_ROW (r) sums[r] = broadcast_i32(kind.zero ? ACT->bias[s % subs] : 0);
            UNROLLED (int i = 0; i < quads; i++) {
                const ints weights = type.weights(block, s * quads + i);
                const bool first = i == 0 && !kind.zero;
                const int column = s % subs * kind.sub + 4 * i;
#if NARROW_SUMS
                if (kind.wide) {
                    EACH_ROW (r) sums[r] = multiply_wide(first, sums[r], weights, ACT->q + 2 * column);
                    continue;
                }
#endif
                EACH_ROW (r) sums[r] = multiply_bytes(first, sums[r], weights, ACT->q + column);
            }
            const floats d = type.d(block, s);
            EACH_ROW (r) {
                out[r] = multiply_add(to_floats(kind.wide ? sums[r] : widen(sums[r])), d * ACT->d, out[r]);
                if (type.offset) out[r] = multiply_add(type.offset(block), broadcast_f32(ACT->sum), out[r]);
                PARK(out[r]);
            }
            if (s % subs == subs - 1) acts += stride * ACT_SIZE(32, kind.wide);
        }
    }
#undef ACT
}

// ---- Float weights: each column has its rows together

typedef struct {
    size_t size;  // of one column
    floats (*weights)(const void *column);
} float_column;

INLINE void tile_float(float_column type, const char *block, int64_t columns, const char *acts, int stride, int n,
                       floats *out) {
    for (const float *x = (const float *)acts; columns > 0; columns -= 32, x += 32 * stride) {
        floats sums[MAX_TILE];
        EACH_ROW (r) sums[r] = (floats){0};
        const int count = columns < 32 ? (int)columns : 32;
        ROLLED (int at = 0; at < count; at += 8, block += 8 * type.size) {
            prefetch(block, 8 * type.size);
            UNROLLED (int i = 0; i < 8; i++) {
                const floats weights = type.weights(block + i * type.size);
                EACH_ROW (r) sums[r] = multiply_add(weights, broadcast_f32(x[32 * r + at + i]), sums[r]);
            }
        }
        EACH_ROW (r) out[r] += sums[r];
    }
}

// ---- A type's `weight_format`, from its description `name` and its packer `pack_name`

// Each row count gets its own copy of the loop, with its sums in registers. A reference makes do with one.
#define TILE_OF(count, loop, type, first, act_size)                                   \
    {                                                                                 \
        floats sums[count];                                                           \
        UNROLLED (int r = 0; r < count; r++) sums[r] = load_floats(out[(first) + r]); \
        loop(type, group, columns, acts + (first) * (act_size), rows, count, sums);   \
        UNROLLED (int r = 0; r < count; r++) store_floats(out[(first) + r], sums[r]); \
    }
#ifdef REFERENCE
#define TILE_BODY(loop, type, act_size) \
    for (int row = 0; row < rows; row++) TILE_OF(1, loop, type, row, act_size)
#else
#define TILE_CASE(count, loop, type) \
    if (rows == count) TILE_OF(count, loop, type, 0, 0)
#define TILE_BODY(loop, type, act_size) \
    TILE_CASE(1, loop, type)            \
    TILE_CASE(2, loop, type)            \
    TILE_CASE(3, loop, type)            \
    TILE_CASE(4, loop, type)            \
    TILE_CASE(5, loop, type)            \
    TILE_CASE(6, loop, type)            \
    TILE_CASE(7, loop, type)            \
    TILE_CASE(8, loop, type)
#endif
#define DEFINE_TILE(name, loop, act_size)                                                          \
    static TARGET void tile_##name(const char *group, int64_t columns, const char *acts, int rows, \
                                   float (*out)[MAX_GROUP]) {                                      \
        TILE_BODY(loop, name, act_size)                                                            \
    }

#define DEFINE_QUANTIZE(name, act_length)                                                                 \
    static TARGET void quantize_##name(const float *values, int64_t count, char *blocks, size_t stride) { \
        for (int64_t at = 0; at < count; at += act_length, blocks += stride)                              \
            quantize_##act_length(name.kind, values + at, (void *)blocks);                                \
    }

#define DEFINE_QUANTISED(name, length, act_length, wide)                                                         \
    DEFINE_TILE(name, tile_##act_length, ACT_SIZE(act_length, wide))                                             \
    DEFINE_QUANTIZE(name, act_length)                                                                            \
    static const act_format activations_##name = {act_length, ACT_SIZE(act_length, wide), quantize_##name};      \
    static const weight_format format_##name = {length, sizeof(packed_##name), pack_##name, &activations_##name, \
                                                tile_##name}

#define DEFINE_256(name) DEFINE_QUANTISED(name, 256, 256, false)
#define DEFINE_32(name, length) DEFINE_QUANTISED(name, length, 32, false)
