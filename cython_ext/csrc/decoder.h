// The whole pass of a small dense model as one ggml op.
//
// In libllama's graph such a model spends a quarter of its pass between ops, and the graph is rebuilt
// whenever the count of rows changes. Here a layer has five barriers, and there is no graph.
#pragma once
#include "ggml.h"
#include "head.h"

// The positions in one page of a text's cache. A page is [layer][KV head][K or V][position][value], in f16.
enum { PAGE_CELLS = 64 };

// How many tensors a layer has, in the order that `decoder.c` lists.
enum { LAYER_TENSORS = 14 };

// The caller has checked every shape, and keeps all that this points to alive.
// `hidden`, `ffn` and `head_size` are multiples of 16, and a head has at most 256 values.
typedef struct {
    int layers, hidden, ffn, heads, kv_heads, head_size, context;
    float epsilon;
    // RoPE turns neighbours, as in Llama's files, or else a value of each half.
    bool turns_neighbours;
    const float *frequencies;
    struct ggml_tensor *embedding, *final_norm, *head, **layer_tensors;
} decoder_spec;

typedef struct {
    int32_t token, position;
    char **pages;   // of its text, up to its position
    float *logits;  // NULL if they are not wanted
} decoder_row;

typedef struct dg_decoder dg_decoder;

// Repacks the weights for an instruction set. NULL if memory ran out.
dg_decoder *dg_decoder_new(int set, int threads, const decoder_spec *spec);
void dg_decoder_free(dg_decoder *decoder);

// Before each pass. A text's rows come in the order of their positions. Both must outlive the pass.
void dg_decoder_begin(dg_decoder *decoder, const decoder_row *rows, int count, const head_rows *head);

// The op. Its user data is the decoder.
void dg_decode(struct ggml_tensor *unused, int thread, int threads, void *decoder);
