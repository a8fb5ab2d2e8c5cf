// TQ1_0. In the file:  | 160 weights 32 | 80 weights 16 | 16 weights 4 | d 2 |
// A byte is a fraction whose first digits in base 3 are weights, stored 1 too high. In each of the
// three runs, the first digits of all bytes come first.
// Packed, three quads hold 15 of a quarter's 16, digit after digit, and the last is in a plane.
#pragma once
#include "tq2_0.h"

typedef struct {
    uint16_t d[LANES];
    quad fractions[12], last;
} packed_tq1_0;

static TARGET void pack_tq1_0(const uint8_t *block, int row, void *packed) {
    packed_tq1_0 *to = packed;
    uint8_t bytes[52], digits[260];
    memcpy(bytes, block, sizeof bytes);
    for (int n = 0; n < 5; n++) {
        for (int i = 0; i < 32; i++) digits[32 * n + i] = bytes[i] * 3 >> 8;
        for (int i = 0; i < 16; i++) digits[160 + 16 * n + i] = bytes[32 + i] * 3 >> 8;
        for (int i = 0; i < 4; i++) digits[240 + 4 * n + i] = bytes[48 + i] * 3 >> 8;
        for (int i = 0; i < 52; i++) bytes[i] *= 3;
    }
    uint32_t last[4];
    for (int part = 0; part < 4; part++) {
        for (int i = 0; i < 3; i++) {
            uint32_t numbers = 0;
            for (int n = 0; n < 5; n++) numbers = 3 * numbers + word_at(digits, 16 * part + 5 * i + n);
            // The top bit is flipped, for signed comparisons. Tripling keeps it so.
            for (int b = 0; b < 4; b++)
                to->fractions[3 * part + i][4 * row + b] =
                    (uint8_t)(((numbers >> 8 * b & 255) * 256 + 242) / 243 ^ 128);
        }
        last[part] = word_at(digits, 16 * part + 15);
    }
    pack_plane(last, 4, 0, 2, row, &to->last);
    memcpy(&to->d[row], block + 52, 2);
}

INLINE ints tq1_0_weights(const void *block, int part, int i) {
    typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
    typedef int8_t signed_bytes __attribute__((vector_size(4 * LANES)));
    const packed_tq1_0 *from = block;
    if (i == 15) return field(from->last, 2 * part, 2, 0);
    bytes fraction = (bytes)load_ints(from->fractions[3 * part + i / 5]);
    UNROLLED (int n = 0; n < i % 5; n++) {
        bytes twice = fraction + fraction;
        // Or the compiler would multiply, which x86 cannot do to bytes.
        HOLD(twice);
        fraction += twice;
    }
    return (ints)(-((signed_bytes)fraction > 85 - 128) - ((signed_bytes)fraction > 170 - 128));
}

static const block_256 tq1_0 = {
    {.sub = 32, .zero = 1, .largest = 1}, sizeof(packed_tq1_0), leading_halves, tq1_0_weights, unit_scales, NULL};
DEFINE_256(tq1_0);
