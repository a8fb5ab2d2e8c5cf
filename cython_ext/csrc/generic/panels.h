// The shared path of the codebook types. Their lookups cost more than a tile's products, so a block
// is first expanded to a panel of bytes, once for all rows, and one tile multiplies all panels.
#pragma once
#include "../codebooks.h"
#include "tiles.h"

// ---- For parsers

INLINE uint16_t short_at(const uint8_t *bytes, int index) {
    return (uint16_t)(bytes[2 * index] | bytes[2 * index + 1] << 8);
}

// An even number of each eight weights is negative.
INLINE uint8_t with_eighth_sign(unsigned seven) { return (uint8_t)(seven | __builtin_parity(seven) << 7); }

// A word with four times seven signs and then a scale, for the 32 weights of sub-block `s`.
INLINE void parse_signs_and_scale(uint32_t word, int s, coded_block *to) {
    for (int i = 0; i < 4; i++) to->signs[4 * s + i] = with_eighth_sign(word >> 7 * i & 127);
    to->scales[2 * s] = to->scales[2 * s + 1] = (uint8_t)(word >> 28);
}

// ---- The packed block, of about the file's size:  | scales | signs | indices' high bits | low bytes | d |

// Where its parts start, in quads.
#define SIGNS_AT(sub) (32 / (sub))
#define HIGH_AT(sub, has_signs) (SIGNS_AT(sub) + 8 * (has_signs))
#define LOW_AT(span, bits, sub, has_signs) (HIGH_AT(sub, has_signs) + 8 / (span) * ((bits) - 8))
#define CODED_SIZE(span, bits, sub, has_signs) \
    ((LOW_AT(span, bits, sub, has_signs) + 64 / (span)) * sizeof(quad) + 2 * LANES)

// Indices are put together in vectors of 16-bit numbers: one entry of each row, and then the next.
// Each number of their high bits serves several such vectors, the first from its lowest bits.
INLINE void pack_high_bits(const uint16_t *indices, int count, int bits, int row, quad *to) {
    const int fields = 16 / bits;
    for (int i = 0; i < count / fields; i++) {
        uint16_t number = 0;
        for (int f = 0; f < fields; f++) number |= indices[(i / 2 * fields + f) * 2 + i % 2] >> 8 << f * bits;
        memcpy(&to[i / 2][2 * (i % 2 * LANES + row)], &number, 2);
    }
}

INLINE void pack_coded(codebook book, const uint8_t *block, int row, quad *to) {
    coded_block from;
    book.parse(block, &from);
    for (int i = 0; i < SIGNS_AT(book.sub); i++) {
        uint32_t word = 0;
        for (int s = 0; s < 8; s++) word |= (uint32_t)from.scales[(8 * i + s) * book.sub / 16] << 4 * s;
        memcpy(&to[i][4 * row], &word, 4);
    }
    // Four entries to a word. Shifted by 3, 2, 1 and 0, it has one's signs above its codes.
    for (int i = 0; i < 8 && book.has_signs; i++) {
        uint32_t word = 0;
        for (int e = 0; e < 4; e++)
            word |= (bits_to_bytes(from.signs[4 * i + e]) | bits_to_bytes(from.signs[4 * i + e] >> 4) << 4) << e;
        memcpy(&to[SIGNS_AT(book.sub) + i][4 * row], &word, 4);
    }
    const int count = 256 / book.span;
    if (book.index_bits > 8)
        pack_high_bits(from.indices, count, book.index_bits - 8, row, to + HIGH_AT(book.sub, book.has_signs));
    uint8_t *low = to[LOW_AT(book.span, book.index_bits, book.sub, book.has_signs)];
    for (int i = 0; i < count; i++) low[i * LANES + row] = (uint8_t)from.indices[i];
    memcpy(low + count * LANES + 2 * row, &from.d, 2);
}

// ---- The panel

enum { PANEL_ZERO = 43 };

typedef struct {
    floats d;
    ints scales[16], weights[64];
} panel;

INLINE void unpack_indices(codebook book, const quad *from, shorts *to) {
    const int bits = book.index_bits - 8, fields = 16 / bits;
    const quad *high = from + HIGH_AT(book.sub, book.has_signs);
    const uint8_t *low = from[LOW_AT(book.span, book.index_bits, book.sub, book.has_signs)];
    for (int i = 0; i < 128 / book.span / fields; i++) {
        const shorts numbers = (shorts)load_ints(high[i]);
        UNROLLED (int f = 0; f < fields; f++) {
            const shorts moved = f * bits < 8 ? numbers << (8 - f * bits) : numbers >> (f * bits - 8);
            *to++ = (shorts)load_byte_pairs(low) | (moved & (uint16_t)(((1 << bits) - 1) << 8));
            low += 2 * LANES;
        }
    }
}

INLINE void expand_coded(codebook book, const quad *from, panel *to) {
    const size_t size = CODED_SIZE(book.span, book.index_bits, book.sub, book.has_signs);
    int8_t table[16];
    UNROLLED (int code = 0; code < 16; code++)
        table[code] = (int8_t)(PANEL_ZERO + (code < 8 ? 1 : -1) * book.values[code % 8]);
    to->d = book.unit * load_halves((const char *)from + size - 2 * LANES);
    UNROLLED (int s = 0; s < 16; s++) {
        const int at = s * 16 / book.sub;
        to->scales[s] = (ints)(((words)load_ints(from[at / 8]) >> at % 8 * 4 << 1 & 30) | 1);
    }
    shorts unpacked[32];
    const int width = book.index_bits > 8 ? 2 : 1;
    if (width == 2) unpack_indices(book, from, unpacked);
    const uint8_t *indices =
        width == 2 ? (const uint8_t *)unpacked : from[LOW_AT(book.span, 8, book.sub, book.has_signs)];
    ROLLED (int part = 0; part < 8; part++) {
        prefetch((const char *)from + part * (size / 8), size / 8);
        UNROLLED (int e = 0; e < 4; e++) {
            words codes = {0};
            UNROLLED (int half = 0; half < 8 / book.span; half++, indices += width * LANES)
                codes |= (words)gather(dg_codes[book.type], indices, width) << 4 * half;
            if (book.has_signs) codes |= (words)load_ints(from[SIGNS_AT(book.sub) + part]) << (3 - e) & 0x88888888;
            to->weights[8 * part + 2 * e] = look_up(table, (ints)(codes & 15 * EACH_BYTE));
            to->weights[8 * part + 2 * e + 1] = look_up(table, (ints)(codes >> 4 & 15 * EACH_BYTE));
        }
    }
}

INLINE ints panel_weights(const void *block, int part, int i) { return ((const panel *)block)->weights[16 * part + i]; }

INLINE ints panel_scales(const void *block, int part, int s) { return ((const panel *)block)->scales[4 * part + s]; }

static const block_256 panels = {{.sub = 16, .zero = PANEL_ZERO, .largest = PANEL_ZERO},
                                 sizeof(panel),
                                 load_floats,
                                 panel_weights,
                                 panel_scales,
                                 NULL,
                                 .cached = true};
DEFINE_TILE(panels, tile_256, ACT_SIZE(256, false))
DEFINE_QUANTIZE(panels, 256)
static const act_format panel_activations = {256, ACT_SIZE(256, false), quantize_panels};
static const weight_format format_panels = {256, sizeof(panel), NULL, &panel_activations, tile_panels};

// For the rows of one tile, a block at a time, so that the panel stays in L1.
static TARGET void expand_and_tile(const weight_format *format, const char *group, int64_t columns, const char *acts,
                                   int rows, float (*out)[MAX_GROUP]) {
    for (; columns > 0; columns -= 256, group += format->size, acts += rows * ACT_SIZE(256, false)) {
        panel expanded;
        format->expand(group, &expanded);
        tile_panels((const char *)&expanded, 256, acts, rows, out);
    }
}

#define DEFINE_CODED(name, type, span, bits, has_signs, sub, unit, ...)                                                \
    static const codebook name = {type, parse_##name, span, bits, has_signs, sub, unit, {__VA_ARGS__}};                \
    static const weight_format format_##name;                                                                          \
    static TARGET void pack_##name(const uint8_t *block, int row, void *packed) {                                      \
        pack_coded(name, block, row, packed);                                                                          \
    }                                                                                                                  \
    static TARGET void expand_##name(const char *block, void *to) { expand_coded(name, (const quad *)block, to); }     \
    static void tile_##name(const char *group, int64_t columns, const char *acts, int rows, float (*out)[MAX_GROUP]) { \
        expand_and_tile(&format_##name, group, columns, acts, rows, out);                                              \
    }                                                                                                                  \
    static const weight_format format_##name = {256,           CODED_SIZE(span, bits, sub, has_signs),                 \
                                                pack_##name,   &panel_activations,                                     \
                                                tile_##name,   &name,                                                  \
                                                expand_##name, &format_panels}
