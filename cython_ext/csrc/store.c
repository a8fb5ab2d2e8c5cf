#define _DEFAULT_SOURCE
#include "store.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ggml-backend.h"
#include "ops.h"

// Matrices share large mappings, so that small ones get huge pages too.
enum { MAPPING_SIZE = 256 << 20, RELEASE_EVERY = 8 << 20 };

static size_t page_up(size_t bytes) { return GGML_PAD(bytes, (size_t)sysconf(_SC_PAGESIZE)); }

static size_t packed_size(const packed_matrix *matrix) {
    return page_up((size_t)(matrix->experts * ceil_div(matrix->rows, matrix->group)) * matrix->group_size);
}

static char *allocate(matrix_store *store, size_t size) {
    if (size > store->room_size) {
        const size_t length = size > MAPPING_SIZE ? size : MAPPING_SIZE;
        char *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (mapping == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
        madvise(mapping, length, MADV_HUGEPAGE);
#endif
        if (store->room_size) munmap(store->room, store->room_size);
        store->room = mapping, store->room_size = length;
    }
    store->room += size, store->room_size -= size;
    return store->room - size;
}

// Only for a mapped file, whose pages come back when something reads them again.
static void release(const uint8_t *begin, const uint8_t *end) {
    const uintptr_t first = page_up((uintptr_t)begin), last = page_up((uintptr_t)end + 1) - page_up(1);
    if (first < last) madvise((void *)first, last - first, MADV_DONTNEED);
}

static void pack(const packed_matrix *matrix, const struct ggml_tensor *weights) {
    const weight_format *format = matrix->format;
    // An adapter's buffer has the same name as its model's, but is ordinary memory.
    const bool mapped =
        strcmp(ggml_backend_buffer_name(weights->buffer), "CPU_Mapped") == 0 && !strstr(weights->name, ".lora_");
    const size_t block_size = ggml_row_size(weights->type, format->length), blocks = matrix->group_size / format->size;
    const uint8_t *from = weights->data, *released = from;
    const int64_t groups = ceil_div(matrix->rows, matrix->group), total = matrix->experts * matrix->rows;
    for (int64_t index = 0; index < total; index++) {
        const int64_t expert = index / matrix->rows, row = index % matrix->rows;
        char *group = matrix->data + (expert * groups + row / matrix->group) * matrix->group_size;
        const int lane = (int)(row % matrix->group);
        for (size_t b = 0; b < blocks; b++, from += block_size) format->pack(from, lane, group + b * format->size);
        if (mapped && (from - released >= RELEASE_EVERY || index + 1 == total)) {
            release(weights->data, from);
            released = from;
        }
    }
}

static bool covers(const packed_matrix *matrix, const weight_format *format, const struct ggml_tensor *weights) {
    const bool has_rows = weights->ne[2] == 1 ? matrix->rows >= weights->ne[1]
                                              : matrix->rows == weights->ne[1] && matrix->experts >= weights->ne[2];
    return matrix->source == weights->data && matrix->format == format && matrix->columns == weights->ne[0] && has_rows;
}

packed_matrix *dg_store_get(matrix_store *store, const isa *set, const struct ggml_tensor *weights) {
    const weight_format *format = format_of(set, weights->type);
    // A graph asks in the order of packing, so the next one is nearly always it.
    packed_matrix *matrix = store->recent ? store->recent->next : NULL;
    if (!matrix || !covers(matrix, format, weights))
        for (matrix = store->first; matrix && !covers(matrix, format, weights);) matrix = matrix->next;
    if (matrix) return store->recent = matrix;

    if (!(matrix = calloc(1, sizeof *matrix))) return NULL;
    matrix->source = weights->data;
    matrix->format = format;
    matrix->columns = weights->ne[0];
    matrix->rows = weights->ne[1];
    matrix->experts = weights->ne[2];
    matrix->group = set->group;
    matrix->group_size = weights->ne[0] / matrix->format->length * matrix->format->size;
    if (!(matrix->data = allocate(store, packed_size(matrix)))) {
        free(matrix);
        return NULL;
    }
    if (format->book) dg_read_codebook(format->book);
    pack(matrix, weights);
    *(store->last ? &store->last->next : &store->first) = matrix;
    return store->recent = store->last = matrix;
}

static void drop(matrix_store *store, const void *source, bool all) {
    store->last = store->recent = NULL;
    for (packed_matrix **link = &store->first, *matrix; (matrix = *link);) {
        if (all || matrix->source == source) {
            *link = matrix->next;
            munmap(matrix->data, packed_size(matrix));
            free(matrix);
        } else {
            store->last = matrix;
            link = &matrix->next;
        }
    }
}

void dg_store_forget(matrix_store *store, const void *source) { drop(store, source, false); }

void dg_store_free(matrix_store *store) {
    drop(store, NULL, true);
    if (store->room_size) munmap(store->room, store->room_size);
}
