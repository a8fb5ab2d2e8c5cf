// A trimmed head: the part of the vocabulary that a draft scores. The other logits are not written.
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int leading;  // a multiple of 16, or 0 for the whole head
    int count;
    const int32_t *extra;  // further rows, in rising order
} head_rows;

// Weight rows are multiplied a group at a time, so only the first extra row of a group needs a turn.
static inline bool opens_group(const head_rows *head, int index, int group) {
    return index == 0 || head->extra[index] / group != head->extra[index - 1] / group;
}
