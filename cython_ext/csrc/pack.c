// From ggml's blocks to the packed layouts, and the table of supported types.
#include "avx2.h"
#include "layout.h"

#ifdef DG_X86
#define EACH_BYTE 0x01010101u

static inline uint32_t word_at(const uint8_t *bytes, int index) {
    uint32_t word;
    memcpy(&word, bytes + 4 * index, 4);
    return word;
}

static inline void interleave(const uint8_t *bytes, int quads, int row, quad *to) {
    for (int i = 0; i < quads; i++) memcpy(&to[i][4 * row], bytes + 4 * i, 4);
}

// Two halves, then eight scales and eight mins of six bits each in twelve bytes.
static void pack_k_scales(const uint8_t *block, int row, k_scales *to) {
    memcpy(&to->d[row], block, 2);
    memcpy(&to->dmin[row], block + 2, 2);
    const uint8_t *bits = block + 4;
    for (int s = 0; s < 4; s++) {
        to->scales[s][row] = bits[s] & 63;
        to->scales[s + 4][row] = (bits[s + 8] & 15) | (bits[s] >> 6) << 4;
        to->mins[s / 2][row][s % 2] = bits[s + 4] & 63;
        to->mins[s / 2 + 2][row][s % 2] = bits[s + 8] >> 4 | (bits[s + 4] >> 6) << 4;
    }
}

static void pack_q4_k(const uint8_t *block, int row, void *packed) {
    packed_q4_k *to = packed;
    pack_k_scales(block, row, &to->k);
    interleave(block + 16, 32, row, to->low);
}

static void pack_q5_k(const uint8_t *block, int row, void *packed) {
    packed_q5_k *to = packed;
    pack_k_scales(block, row, &to->k);
    // In the file, bit s of byte i belongs to weight i of sub-block s.
    for (int part = 0; part < 8; part++) {
        uint32_t bits = 0;
        for (int bit = 0; bit < 8; bit++)
            bits |= (word_at(block + 16, part % 2 * 4 + bit % 4) >> (part / 2 * 2 + bit / 4) & EACH_BYTE) << bit;
        memcpy(&to->high[part][4 * row], &bits, 4);
    }
    interleave(block + 48, 32, row, to->low);
}

static void pack_q6_k(const uint8_t *block, int row, void *packed) {
    packed_q6_k *to = packed;
    UNROLL for (int s = 0; s < 16; s++) {
        const int half = s / 8, part = s / 2 % 4, first = s % 2 * 4;
        uint32_t w[4];
        for (int i = 0; i < 4; i++)
            w[i] = (word_at(block, 16 * half + part % 2 * 8 + first + i) >> part / 2 * 4 & 15 * EACH_BYTE)
                 | (word_at(block + 128, 8 * half + first + i) >> 2 * part & 3 * EACH_BYTE) << 4;
        for (int i = 0; i < 3; i++) w[i] |= (w[3] >> 2 * i & 3 * EACH_BYTE) << 6;
        interleave((const uint8_t *)w, 3, row, to->q + 3 * s);
        to->scales[s][row] = (int8_t)block[192 + s];
    }
    memcpy(&to->d[row], block + 208, 2);
}

static void pack_q4_0(const uint8_t *block, int row, void *packed) {
    packed_q4_0 *to = packed;
    memcpy(&to->d[row], block, 2);
    interleave(block + 2, 4, row, to->low);
}

static void pack_q5_0(const uint8_t *block, int row, void *packed) {
    packed_q5_0 *to = packed;
    memcpy(&to->d[row], block, 2);
    for (int b = 0; b < 4; b++) {
        uint32_t bits = word_at(block + 2, 0) >> b & 0x11111111;
        bits = (bits | bits >> 3) & 0x03030303;
        bits = (bits | bits >> 6) & 0x000f000f;
        to->high[4 * row + b] = (uint8_t)(bits | bits >> 12);
    }
    interleave(block + 6, 4, row, to->low);
}

static void pack_q8_0(const uint8_t *block, int row, void *packed) {
    packed_q8_0 *to = packed;
    memcpy(&to->d[row], block, 2);
    for (int i = 0; i < 16; i++) memcpy(to->q[i][row], block + 2 + 2 * i, 2);
}

static void pack_half(const uint8_t *block, int row, void *packed) {
    for (int i = 0; i < 8; i++) memcpy(&((packed_half *)packed)->w[i][row], block + 2 * i, 2);
}

static void pack_f32(const uint8_t *block, int row, void *packed) {
    for (int i = 0; i < 8; i++) memcpy(&((packed_f32 *)packed)->w[i][row], block + 4 * i, 4);
}

const weight_format *dg_weight_format(enum ggml_type type) {
    static const weight_format formats[GGML_TYPE_COUNT] = {
        [GGML_TYPE_Q4_K] = {256, sizeof(packed_q4_k), pack_q4_k, &dg_act_k, dg_tile_q4_k},
        [GGML_TYPE_Q5_K] = {256, sizeof(packed_q5_k), pack_q5_k, &dg_act_k, dg_tile_q5_k},
        [GGML_TYPE_Q6_K] = {256, sizeof(packed_q6_k), pack_q6_k, &dg_act_k, dg_tile_q6_k},
        [GGML_TYPE_Q4_0] = {32, sizeof(packed_q4_0), pack_q4_0, &dg_act_32, dg_tile_q4_0},
        [GGML_TYPE_Q5_0] = {32, sizeof(packed_q5_0), pack_q5_0, &dg_act_32, dg_tile_q5_0},
        [GGML_TYPE_Q8_0] = {32, sizeof(packed_q8_0), pack_q8_0, &dg_act_wide, dg_tile_q8_0},
        [GGML_TYPE_F32] = {8, sizeof(packed_f32), pack_f32, &dg_act_float, dg_tile_f32},
        [GGML_TYPE_F16] = {8, sizeof(packed_half), pack_half, &dg_act_float, dg_tile_f16},
        [GGML_TYPE_BF16] = {8, sizeof(packed_half), pack_half, &dg_act_float, dg_tile_bf16},
    };
    return formats[type].size ? &formats[type] : NULL;
}
#else
const weight_format *dg_weight_format(enum ggml_type type) {
    (void)type;
    return NULL;
}
#endif
