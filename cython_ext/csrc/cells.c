#include "cells.h"

#include <stdlib.h>

#include "ops.h"

// A model with a sliding window has two caches. Keys and values are written just before attention.
enum { MAX_CACHES = 4, REMEMBERED_WRITES = 4 };

typedef struct {
    void *data;
    size_t size;
} buffer;

typedef struct {
    const struct ggml_tensor *keys;  // of its first layer, which stands for the cache
    buffer positions;                // by cell
    const struct ggml_tensor *mask;  // what `views` were made from in this pass, or NULL
    buffer views, lists;
} cache;

struct dg_cells {
    int rows;
    const int32_t *positions, *owners;
    const struct ggml_tensor *writes[REMEMBERED_WRITES];
    cache caches[MAX_CACHES];
    buffer order;
};

dg_cells *dg_cells_new(void) { return calloc(1, sizeof(dg_cells)); }

void dg_cells_free(dg_cells *cells) {
    if (!cells) return;
    for (cache *c = cells->caches; c < cells->caches + MAX_CACHES; c++) {
        free(c->positions.data);
        free(c->views.data);
        free(c->lists.data);
    }
    free(cells->order.data);
    free(cells);
}

void dg_cells_begin(dg_cells *cells, int rows, const int32_t *positions, const int32_t *owners) {
    cells->rows = rows, cells->positions = positions, cells->owners = owners;
    memset(cells->writes, 0, sizeof cells->writes);
    for (int i = 0; i < MAX_CACHES; i++) cells->caches[i].mask = NULL;
}

// Growing drops the content.
static bool reserve(buffer *b, size_t size) {
    if (size <= b->size) return true;
    free(b->data);
    b->data = calloc(1, size);
    b->size = b->data ? size : 0;
    return b->data;
}

// Note which cells this pass writes, from the indices of the node that writes `keys`.
static cache *record_writes(dg_cells *cells, const struct ggml_tensor *keys) {
    const struct ggml_tensor *indices = NULL;
    for (int i = 0; i < REMEMBERED_WRITES; i++)
        if (cells->writes[i] && cells->writes[i]->view_src == keys) indices = cells->writes[i]->src[1];
    if (!keys || !indices || indices->op != GGML_OP_NONE || ggml_nelements(indices) != cells->rows) return NULL;

    cache *c = cells->caches;
    while (c->keys && c->keys != keys)
        if (++c == cells->caches + MAX_CACHES) return NULL;
    if (!reserve(&c->positions, ggml_nrows(keys) * sizeof(int32_t))) return NULL;
    c->keys = keys;
    const int64_t *written = indices->data;
    for (int row = 0; row < cells->rows; row++) ((int32_t *)c->positions.data)[written[row]] = cells->positions[row];
    return c;
}

void dg_cells_placed(dg_cells *cells, const struct ggml_tensor *keys, const uint32_t *filled, int start, int count) {
    for (cache *c = cells->caches; c < cells->caches + MAX_CACHES; c++)
        for (int i = 0; c->keys == keys && i < count; i++) ((int32_t *)c->positions.data)[filled[i]] = start + i;
}

static int compare(const void *a, const void *b) {
    const int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

// The columns that any of `rows` mask rows sees, by position. Each is position << 32 | column.
static int64_t sort_visible(const uint16_t *mask, int rows, int64_t columns, const int32_t *list,
                            const int32_t *positions, int64_t *order) {
    int64_t count = 0, sorted = 0;
    for (int64_t column = 0; column < columns; column++) {
        if (list[column] < 0) continue;
        int row = 0;
        while (row < rows && mask[row * columns + column] == HALF_MINUS_INF) row++;
        if (row < rows) order[count++] = (int64_t)positions[list[column]] << 32 | column;
    }
    // Usually only the newest few are out of place.
    while (sorted + 1 < count && order[sorted] < order[sorted + 1]) sorted++;
    int64_t least = INT64_MAX;
    for (int64_t i = sorted + 1; i < count; i++)
        if (order[i] < least) least = order[i];
    while (sorted > 0 && order[sorted - 1] > least) sorted--;
    qsort(order + sorted, count - sorted, sizeof *order, compare);
    return count;
}

static bool make_views(dg_cells *cells, cache *c, const struct ggml_tensor *mask, const struct ggml_tensor *lists) {
    const int64_t columns = mask->ne[0];
    const int sequences = cells->owners[cells->rows - 1] + 1;
    if (!reserve(&cells->order, columns * sizeof(int64_t)) || !reserve(&c->views, cells->rows * sizeof(row_view))
        || !reserve(&c->lists, columns * (sequences * sizeof(int32_t) + cells->rows * sizeof(uint16_t))))
        return false;
    int64_t *order = cells->order.data;
    char *room = c->lists.data;
    for (int first = 0, end = 0; first < cells->rows; first = end) {
        while (end < cells->rows && cells->owners[end] == cells->owners[first]) end++;
        const int32_t *list = (const int32_t *)lists->data + first / mask->ne[1] * columns;
        const uint16_t *seen = (const uint16_t *)mask->data + first * columns;
        const int64_t count = sort_visible(seen, end - first, columns, list, c->positions.data, order);
        const int64_t padded = GGML_PAD(count, 8);

        int32_t *own_cells = (int32_t *)room;
        room += padded * sizeof(int32_t);
        for (int64_t i = 0; i < padded; i++) own_cells[i] = i < count ? list[(int32_t)order[i]] : -1;
        for (int row = first; row < end; row++, seen += columns) {
            uint16_t *own_mask = (uint16_t *)room;
            room += padded * sizeof(uint16_t);
            for (int64_t i = 0; i < padded; i++) own_mask[i] = i < count ? seen[(int32_t)order[i]] : HALF_MINUS_INF;
            ((row_view *)c->views.data)[row] = (row_view){own_cells, own_mask, padded};
        }
    }
    c->mask = mask;
    return true;
}

static const row_view *views_of(dg_cells *cells, const struct ggml_tensor *node) {
    const struct ggml_tensor *mask = node->src[3], *lists = node->src[5];
    for (cache *c = cells->caches; c < cells->caches + MAX_CACHES; c++)
        if (c->mask == mask) return c->views.data;
    // A mask that the graph computes has no values yet. libllama may also cut a pass in parts.
    if (!lists || lists->op != GGML_OP_NONE || mask->op != GGML_OP_NONE || ggml_nrows(mask) != cells->rows) return NULL;
    cache *c = record_writes(cells, node->src[1]->view_src);
    return c && make_views(cells, c, mask, lists) ? c->views.data : NULL;
}

bool dg_cells_observe(dg_cells *cells, struct ggml_tensor *node) {
    if (node->op == GGML_OP_SET_ROWS && node->src[1]->type == GGML_TYPE_I64) {
        memmove(cells->writes + 1, cells->writes, (REMEMBERED_WRITES - 1) * sizeof *cells->writes);
        cells->writes[0] = node;
    }
    if (node->op != GGML_OP_CUSTOM || !node->src[3] || node->src[3]->type != GGML_TYPE_F16) return true;
    const row_view *views = views_of(cells, node);
    set_link(node, views);
    return views;
}
