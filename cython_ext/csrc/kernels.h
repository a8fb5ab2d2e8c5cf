// What Cython calls: the takeover of graph nodes by our kernels, and scans of logit rows.
#pragma once
#include "ggml.h"
#include "head.h"

// Repacked weights and scratch memory. Serves one running graph at a time.
typedef struct dg_kernels dg_kernels;

// The instruction sets that this CPU runs, the fastest first, and then NULL.
const char *dg_isa_name(int index);

// `set` is one of those indices. NULL if memory ran out.
dg_kernels *dg_kernels_new(int set, int threads);
void dg_kernels_free(dg_kernels *kernels);

// Call for every node before its graph runs. Returns whether our kernel now computes it.
bool dg_take_over(dg_kernels *kernels, struct ggml_tensor *node);

// Have a product that was taken over compute only what `head` says at the time.
void dg_trim(struct ggml_tensor *node, const head_rows *head);

// Call for every node of a graph that runs in one piece. With `on`, only those run that a write to a cache needs.
void dg_only_write_caches(struct ggml_tensor *node, bool on);

// Whether weights of this type get a repacked copy.
bool dg_packs(enum ggml_type type);

// Drop the repacked copy of weights that are about to be freed.
void dg_forget(dg_kernels *kernels, const struct ggml_tensor *weights);

// The scans of a row of logits take one of those indices too, or -1 for plain loops.

// The first index of the largest value.
int dg_argmax(int set, const float *logits, int count);

// The k largest of `count` logits, best first, and the log of the sum of all their exponentials.
// That sum is not finite if any logit is NaN or +Inf.
float dg_top_k(int set, const float *logits, int count, int k, int32_t *indices, float *values);
