// IQ4_NL: Q4_0's block, whose nibbles pick from sixteen unevenly spaced values.
#pragma once
#include "q4_0.h"

#define STORED(value) (int8_t)((value) + BYTE_ZERO)
static const int8_t iq4_values[16] = {
    STORED(-127), STORED(-104), STORED(-83), STORED(-65), STORED(-49), STORED(-35), STORED(-22), STORED(-10),
    STORED(1),    STORED(13),   STORED(25),  STORED(38),  STORED(53),  STORED(69),  STORED(89),  STORED(113),
};

typedef packed_q4_0 packed_iq4_nl;
#define pack_iq4_nl pack_q4_0

INLINE ints iq4_nl_weights(const void *block, int i) { return look_up(iq4_values, q4_0_weights(block, i)); }

static const block_32 iq4_nl = {
    {.sub = 32, .zero = BYTE_ZERO, .largest = 127}, sizeof(packed_iq4_nl), 32, leading_d, iq4_nl_weights, NULL};
DEFINE_32(iq4_nl, 32);
