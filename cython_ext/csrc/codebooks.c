#include "codebooks.h"

#include <math.h>
#include <pthread.h>

uint32_t dg_codes[GGML_TYPE_COUNT][1 << 12];

static uint32_t code_of(const codebook *book, float value) {
    uint32_t code = 0;
    while (code < 7 && fabsf(value - book->values[code]) > 0.5f) code++;
    return code;
}

// Has ggml decode random blocks until every index has come up.
static void learn(const codebook *book) {
    bool seen[1 << 12] = {false};
    uint32_t random = 1;
    for (int missing = 1 << book->index_bits; missing;) {
        uint16_t block[64];
        for (int i = 0; i < 64; i++) block[i] = (uint16_t)((random = random * 1664525 + 1013904223) >> 16);
        coded_block parsed;
        book->parse((const uint8_t *)block, &parsed);
        const float d = book->unit * ggml_fp16_to_fp32(parsed.d);
        if (!isnormal(d)) continue;
        float weights[256];
        ggml_get_type_traits(book->type)->to_float(block, weights, 256);
        for (int at = 0; at < 256; at += book->span) {
            const int index = parsed.indices[at / book->span];
            if (seen[index]) continue;
            uint32_t codes = 0;
            for (int i = 0; i < book->span; i++) {
                const float value = weights[at + i] / (d * (float)(2 * parsed.scales[at / 16] + 1));
                codes |= code_of(book, book->has_signs ? fabsf(value) : value) << (i % 4 * 8 + i / 4 * 4);
            }
            dg_codes[book->type][index] = codes;
            seen[index] = true, missing--;
        }
    }
}

void dg_read_codebook(const codebook *book) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool known[GGML_TYPE_COUNT];
    pthread_mutex_lock(&lock);
    if (!known[book->type]) learn(book);
    known[book->type] = true;
    pthread_mutex_unlock(&lock);
}
