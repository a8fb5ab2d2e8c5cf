// Our kernels as ggml custom ops. Every thread of the pool enters each; ggml's barrier follows.
#pragma once
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "head.h"
#include "isa.h"

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t ceil_div(int64_t count, int64_t length) { return (count + length - 1) / length; }

typedef struct {
    _Alignas(64) atomic_int value;
} counter;

// Returns once `expected` arrivals have been counted.
static inline void barrier(counter *arrived, int expected) {
    atomic_fetch_add(&arrived->value, 1);
    for (int spins = 0; atomic_load(&arrived->value) < expected; spins++)
        if (spins > 20000) sched_yield();  // a thread has lost its core
}

static inline void *zeroed_lines(size_t size) {
    void *memory = aligned_alloc(64, GGML_PAD(size, 64));
    return memory ? memset(memory, 0, size) : NULL;
}

typedef struct workspace {
    const isa *set;
    int threads;
    // Both are sized before the graph runs.
    char *matmul_scratch, *attention_scratch;
    size_t matmul_size, attention_size;
    // What `matmul_scratch` holds, so that matrices with the same input quantise it once.
    const struct ggml_tensor *quantized, *routed_by;
    const void *quantized_as;
    counter arrived, left;
    counter *claimed;  // per thread: how many of its chunks have been taken
} workspace;

// The last thread out leaves the counters ready for the next op. Returns whether this is that one.
static inline bool leave(workspace *work, int threads) {
    if (atomic_fetch_add(&work->left.value, 1) < threads - 1) return false;
    for (int i = 0; i < threads; i++) atomic_store_explicit(&work->claimed[i].value, 0, memory_order_relaxed);
    atomic_store_explicit(&work->arrived.value, 0, memory_order_relaxed);
    atomic_store_explicit(&work->left.value, 0, memory_order_relaxed);
    return true;
}

// For MUL_MAT and MUL_MAT_ID nodes. The op's user data is the packed_matrix. The link of a MUL_MAT may be
// the `head_rows` that are wanted of it.
bool dg_matmul_supports(const isa *set, const struct ggml_tensor *node);
size_t dg_matmul_scratch(const workspace *work, const struct ggml_tensor *node);
void dg_matmul(struct ggml_tensor *node, int thread, int threads, void *matrix);

// A custom op's parameters overwrite a node's own, so those are kept from word SAVED_PARAMS of
// `op_params`. After them is room for one pointer, the node's link, which starts as NULL.
enum { SAVED_PARAMS = 8, LINK = 12 };

static inline void set_link(struct ggml_tensor *node, const void *link) {
    memcpy(node->op_params + LINK, &link, sizeof link);
}

static inline const void *link_of(const struct ggml_tensor *node) {
    const void *link;
    memcpy(&link, node->op_params + LINK, sizeof link);
    return link;
}

// For FLASH_ATTN_EXT nodes. The op's user data is the workspace. Its link may be a `row_view` for
// each row, which replace the node's own cell lists and mask.

// What one row attends to. `cells` is each column's row of the cache, or NULL where they are the same.
typedef struct {
    const int32_t *cells;
    const uint16_t *mask;
    int64_t columns;
} row_view;
bool dg_attention_supports(const struct ggml_tensor *node);
size_t dg_attention_scratch(const struct ggml_tensor *node);  // per thread
void dg_attention(struct ggml_tensor *node, int thread, int threads, void *work);

// For GATED_DELTA_NET nodes. The op's user data is the workspace. Its link may be the CPY node that
// stores its snapshots, which then need not run.
bool dg_recurrence_supports(const struct ggml_tensor *node);
bool dg_recurrence_can_write(const struct ggml_tensor *node, const struct ggml_tensor *copy);
void dg_recurrence(struct ggml_tensor *node, int thread, int threads, void *work);
// For the GET_ROWS node that fetches its state: links it to the cache's row, and copies nothing.
bool dg_recurrence_can_read(const struct ggml_tensor *node, const struct ggml_tensor *rows);
void dg_locate_state(struct ggml_tensor *rows, int thread, int threads, void *unused);

// For SSM_CONV nodes. The op's user data is the workspace.
bool dg_convolution_supports(const struct ggml_tensor *node);
void dg_convolution(struct ggml_tensor *node, int thread, int threads, void *work);
