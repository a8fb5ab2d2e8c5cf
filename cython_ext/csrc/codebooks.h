// The types whose weights come from a codebook: IQ1, IQ2 and IQ3. What they share, in any set.
#pragma once
#include "ggml.h"

// One block of 256 weights, taken apart. A weight is `d` * (2 * scale + 1) * its value.
typedef struct {
    uint16_t d;
    uint8_t scales[16];  // for each 16 weights
    uint16_t indices[64];
    uint8_t signs[32];  // a set bit negates its weight
} coded_block;

typedef struct {
    enum ggml_type type;
    void (*parse)(const uint8_t *block, coded_block *to);
    int span;  // the weights of an entry: 4 or 8
    int index_bits;
    bool has_signs;
    int sub;     // the weights that share a scale
    float unit;  // of its values
    // By code. Codes from 8 are these negated.
    int8_t values[8];
} codebook;

// For each type, the codes of every entry: those of its first four weights in the low halves of the
// bytes, and of any others in the high halves.
extern uint32_t dg_codes[GGML_TYPE_COUNT][1 << 12];

// Learn them from ggml, which does not publish its tables. Call it before a type's tile runs.
void dg_read_codebook(const codebook *book);
