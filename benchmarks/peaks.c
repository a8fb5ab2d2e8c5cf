// This machine's limits on AVX2: bytes read from memory, and 8-bit products, per second.
#define _DEFAULT_SOURCE
#include <immintrin.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

double read_bandwidth(int threads) {
    enum { SIZE = 1 << 30 };
    static char *memory;
    if (!memory) {
        memory = aligned_alloc(1 << 21, SIZE);
        madvise(memory, SIZE, MADV_HUGEPAGE);
        memset(memory, 1, SIZE);
    }
    // How many places a thread reads at once matters, so this takes the best of several.
    double best = 0;
    for (long streams = 1; streams <= 8; streams *= 2) {
        const double start = omp_get_wtime();
#pragma omp parallel for num_threads(threads)
        for (long at = 0; at < SIZE / streams; at += 4096) {
            __m256i sum = _mm256_setzero_si256();
            for (long line = at; line < at + 4096; line += 64)
                for (long s = 0; s < streams; s++) sum += *(const __m256i *)(memory + s * (SIZE / streams) + line);
            __asm__ volatile("" : : "x"(sum));
        }
        const double rate = SIZE / (omp_get_wtime() - start);
        best = rate > best ? rate : best;
    }
    return best;
}

// Multiplies alone: no kernel can reach this, since it must also add the products up.
double multiply_peak(int threads) {
    enum { STEPS = 20000000 };
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    for (long i = 0; i < STEPS; i++)
        __asm__ volatile(".rept 16\nvpmaddubsw %%ymm1, %%ymm2, %%ymm0\n.endr" : : : "xmm0");
    return 32.0 * 16 * STEPS * threads / (omp_get_wtime() - start);
}
