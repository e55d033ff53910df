/* kernels/cpu/groups.h: walks down a tile a few rows at a time, and says how far to prefetch. */
#pragma once
#include "kernels/cpu/lanes.h"

typedef struct {
    size_t row, rows; /* `rows` is 0 after the last group */
    size_t ahead;     /* elements from this group to the one to prefetch, within the matrix */

    size_t size, end, lead, matrix_rows, matrix_cols;
} group;

TW_INLINE void next_group(group *g)
{
    g->row += g->rows;
    g->rows = tw_min(g->end - g->row, g->size);
    g->ahead = tw_min(g->lead, g->matrix_rows - g->row - g->rows) * g->matrix_cols;
}

TW_INLINE group first_group(size_t matrix_rows, size_t matrix_cols, tw_tile tile, size_t size)
{
    /* Narrow rows need several groups in flight to cover the latency of memory. */
    enum { LEAD_FLOATS = 2048 };
    group g = {
        .row = tile.row,
        .size = size,
        .end = tile.row + tile.rows,
        .lead = tw_round_up(tw_div_up(LEAD_FLOATS, tile.cols), size),
        .matrix_rows = matrix_rows,
        .matrix_cols = matrix_cols,
    };
    next_group(&g);
    return g;
}
