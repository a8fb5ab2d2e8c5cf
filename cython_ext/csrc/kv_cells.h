// Copies the K/V cells of some positions of a sequence out of libllama's cache, and back in.
//
// libllama's own saved state is of a whole sequence, leaves out the cells behind a sliding window,
// and does not tell which cells it restored. A hybrid's recurrent state is not part of these bytes.
#pragma once
#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

// The bytes of one position, or -1 for a kind of cache that keeps more than cells and a state.
LLAMA_API int64_t dg_kv_cell_bytes(llama_memory_t memory);

// `count` positions from `start` on. False if the sequence lacks one.
LLAMA_API bool dg_kv_save(llama_memory_t memory, llama_seq_id sequence, int start, int count, uint8_t *data);

// Told of each layer's `keys`, and of the cells that got the positions from `start` on.
typedef void dg_placed(void *context, struct ggml_tensor *keys, const uint32_t *cells, int start, int count);

// Add what `dg_kv_save` gave for these `tokens`, but for the first `skip`, which the sequence must
// end with. False if there are too few free cells.
LLAMA_API bool dg_kv_restore(llama_memory_t memory, llama_seq_id sequence, int start, int count, int skip,
                             const llama_token *tokens, const uint8_t *data, dg_placed *placed, void *context);

#ifdef __cplusplus
}
#endif
