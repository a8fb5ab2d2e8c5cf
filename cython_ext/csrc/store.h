// The repacked copies of weight tensors, found by the address of the original.
#pragma once
#include "isa.h"

typedef struct packed_matrix {
    const void *source;
    const weight_format *format;
    int64_t columns, rows, experts;
    int group;  // rows; each expert starts a new one
    size_t group_size;
    char *data;
    struct packed_matrix *next;   // in order of first use
    struct workspace *workspace;  // a custom op gets only one pointer
} packed_matrix;

typedef struct {
    packed_matrix *first, *last, *recent;
    char *room;  // the unused end of the newest mapping
    size_t room_size;
} matrix_store;

// Packs on first use. A tensor's leading rows find the whole tensor's copy. NULL without memory.
packed_matrix *dg_store_get(matrix_store *store, const isa *set, const struct ggml_tensor *weights);
void dg_store_forget(matrix_store *store, const void *source);
void dg_store_free(matrix_store *store);
