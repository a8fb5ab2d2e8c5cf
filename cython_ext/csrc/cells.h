// Gives each sequence of a pass its own K/V cells, in the order of their positions.
//
// libllama lists cells by index and reuses freed ones, so the order of a sum over them would depend
// on the other sequences. Our attention reads these lists instead.
#pragma once
#include "ggml.h"

// Serves one libllama context.
typedef struct dg_cells dg_cells;

dg_cells *dg_cells_new(void);
void dg_cells_free(dg_cells *cells);

// Before a pass: each row's position, and its sequence. A sequence's rows are adjacent. Both arrays
// must outlive the pass.
void dg_cells_begin(dg_cells *cells, int rows, const int32_t *positions, const int32_t *owners);

// For cells of `keys` that were filled without a pass, with the positions from `start` on.
void dg_cells_placed(dg_cells *cells, const struct ggml_tensor *keys, const uint32_t *filled, int start, int count);

// Call for every node, after `dg_take_over`. False for an attention of ours that stays in cell order.
bool dg_cells_observe(dg_cells *cells, struct ggml_tensor *node);
