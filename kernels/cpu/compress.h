/* kernels/cpu/compress.h: the two compressing passes in SIMD, p = error q and q = error^T p.
 *
 * Each takes a group of rows at a time, and prefetches a later group at an even pace while it
 * computes: the memory works through the arithmetic, not before it. A short last group repeats its
 * last row, so that there is one code path. The set gives the sizes of the register tiles, and
 * sum_four(), which adds up the lanes of each of four vectors. */
#pragma once
#include "kernels/cpu/flat.h"
#include "kernels/cpu/groups.h"

/* ---- p = error q ---- */

enum { PROJECT_RANKS = 4 };

/* One sweep along a group of rows, for PROJECT_RANKS columns of q. Everything starts at the tile's
 * first column. */
typedef struct {
    size_t rows[PROJECT_ROWS]; /* where each starts in `error` and `grad` */
    float *error;
    const float *grad;
    float grad_scale;
    const float *q[PROJECT_RANKS];
    size_t fetch, fetch_end, fetch_step; /* the rows to prefetch, by where they start */
} sweep;

TW_INLINE void project_vector(const sweep *s, tw_real sums[PROJECT_ROWS][PROJECT_RANKS], size_t j,
                              size_t lanes, bool add)
{
    tw_real error[PROJECT_ROWS];
    UNROLLED
    for (int r = 0; r < PROJECT_ROWS; r++) {
        error[r] = load_some(s->error + s->rows[r] + j, lanes);
        if (add)
            error[r] = tw_fma(load_some(s->grad + s->rows[r] + j, lanes), tw_splat(s->grad_scale),
                              error[r]);
    }
    /* After all the loads, so that a repeated row gets its gradient once. */
    UNROLLED
    for (int r = 0; r < PROJECT_ROWS; r++)
        if (add)
            store_some(s->error + s->rows[r] + j, error[r], lanes);
    UNROLLED
    for (int k = 0; k < PROJECT_RANKS; k++) {
        tw_real q = in_register(load(s->q[k] + j));
        UNROLLED
        for (int r = 0; r < PROJECT_ROWS; r++)
            sums[r][k] = tw_fma(error[r], q, sums[r][k]);
    }
}

TW_INLINE void project_sweep(const sweep *restrict s, size_t cols, bool add,
                             float dots[PROJECT_ROWS][PROJECT_RANKS])
{
    tw_real sums[PROJECT_ROWS][PROJECT_RANKS];
    UNROLLED
    for (int n = 0; n < PROJECT_ROWS * PROJECT_RANKS; n++)
        sums[n / PROJECT_RANKS][n % PROJECT_RANKS] = tw_splat(0);
    size_t j = 0;
    for (; j + LINE_FLOATS <= cols; j += LINE_FLOATS) {
        size_t fetch = s->fetch;
        do {
            prefetch(s->error + fetch + j);
            prefetch(s->grad + fetch + j);
            fetch += s->fetch_step;
        } while (add && fetch < s->fetch_end);
        UNROLLED
        for (size_t lane = 0; lane < LINE_FLOATS; lane += TW_LANES)
            project_vector(s, sums, j + lane, TW_LANES, add);
    }
    for (; j < cols; j += TW_LANES)
        project_vector(s, sums, j, tw_min(cols - j, TW_LANES), add);
    UNROLLED
    for (int r = 0; r < PROJECT_ROWS; r++)
        sum_four(dots[r], sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
}

static __attribute__((noinline)) void sweep_adding(const sweep *restrict s, size_t cols,
                                                   float dots[PROJECT_ROWS][PROJECT_RANKS])
{
    project_sweep(s, cols, true, dots);
}

static __attribute__((noinline)) void sweep_reading(const sweep *restrict s, size_t cols,
                                                    float dots[PROJECT_ROWS][PROJECT_RANKS])
{
    project_sweep(s, cols, false, dots);
}

static void project(const tw_matrix_op *op, tw_tile tile)
{
    /* The usual gradient is added during the first sweep; any other, before it. */
    bool plain = op->grad && op->grad_type == TW_F32;
    bool fused = plain && !op->discard_error;
    size_t p_stride = tw_factor_stride(op->rows);
    size_t q_stride = tw_factor_stride(op->cols);
    size_t sweeps = tw_div_up(op->rank, PROJECT_RANKS);
    sweep s = {
        .error = op->error + tile.col,
        .grad = (plain ? (const float *)op->grad : op->error) + tile.col,
        .grad_scale = op->grad_scale,
        .fetch_step = op->cols,
    };

    for (group g = first_group(op->rows, op->cols, tile, PROJECT_ROWS); g.rows; next_group(&g)) {
        for (size_t r = 0; r < PROJECT_ROWS; r++)
            s.rows[r] = (g.row + tw_min(r, g.rows - 1)) * op->cols;
        for (size_t r = 0; !fused && r < g.rows; r++)
            add_gradient(op, s.rows[r] + tile.col, tile.cols);

        /* Each later sweep prefetches one row, and the first the rest. */
        size_t fetched = g.rows - tw_min(sweeps - 1, g.rows - 1);
        for (size_t n = 0; n < sweeps; n++) {
            size_t first = n * PROJECT_RANKS;
            for (size_t k = 0; k < PROJECT_RANKS; k++)
                s.q[k] = op->q + tw_min(first + k, op->rank - 1) * q_stride + tile.col;
            s.fetch = s.rows[n == 0 ? 0 : tw_min(fetched + n - 1, g.rows - 1)] + g.ahead;
            s.fetch_end = s.fetch + fetched * op->cols;

            float dots[PROJECT_ROWS][PROJECT_RANKS];
            (fused && n == 0 ? sweep_adding : sweep_reading)(&s, tile.cols, dots);
            for (size_t k = 0; k < tw_min(op->rank - first, PROJECT_RANKS); k++) {
                float *p = op->p + (first + k) * p_stride + g.row;
                for (size_t r = 0; r < g.rows; r++)
                    p[r] = tile.col ? p[r] + dots[r][k] : dots[r][k];
            }
        }
    }
}

/* ---- q = error^T p ---- */

typedef struct {
    const float *rows[BACK_ROWS];
    size_t ahead;
    const float *p; /* at the group's first row; a repeated row meets the padding, which is zero */
    float *q;
    size_t p_stride, q_stride, rank;
} back_group;

/* Holds BACK_ROWS x `vectors` of the error in registers while every column of q passes by. */
TW_INLINE void backproject_vectors(const back_group *b, size_t j, size_t vectors, size_t lanes)
{
    tw_real error[BACK_ROWS][BACK_VECTORS];
    UNROLLED
    for (int r = 0; r < BACK_ROWS; r++) {
        UNROLLED
        for (size_t v = 0; v < vectors; v++) {
            if (v * TW_LANES % LINE_FLOATS == 0)
                prefetch(b->rows[r] + j + v * TW_LANES + b->ahead);
            error[r][v] = load_some(b->rows[r] + j + v * TW_LANES, lanes);
        }
    }
    const float *p = b->p;
    float *q = b->q + j;
    for (size_t k = 0; k < b->rank; k++, p += b->p_stride, q += b->q_stride) {
        tw_real sums[BACK_VECTORS];
        UNROLLED
        for (size_t v = 0; v < vectors; v++)
            sums[v] = load(q + v * TW_LANES);
        UNROLLED
        for (int r = 0; r < BACK_ROWS; r++) {
            UNROLLED
            for (size_t v = 0; v < vectors; v++)
                sums[v] = tw_fma(error[r][v], tw_splat(p[r]), sums[v]);
        }
        UNROLLED
        for (size_t v = 0; v < vectors; v++)
            store_some(q + v * TW_LANES, sums[v], lanes);
    }
}

static void backproject(const tw_matrix_op *op, tw_tile tile)
{
    enum { STEP = BACK_VECTORS * TW_LANES };
    _Static_assert(16 % BACK_ROWS == 0, "a group must end within the padding of p");
    back_group b = {
        .q = op->q + tile.col,
        .p_stride = tw_factor_stride(op->rows),
        .q_stride = tw_factor_stride(op->cols),
        .rank = op->rank,
    };
    for (size_t k = 0; k < b.rank; k++)
        memset(b.q + k * b.q_stride, 0, tile.cols * sizeof(float));

    for (group g = first_group(op->rows, op->cols, tile, BACK_ROWS); g.rows; next_group(&g)) {
        UNROLLED
        for (size_t r = 0; r < BACK_ROWS; r++)
            b.rows[r] = op->error + (g.row + tw_min(r, g.rows - 1)) * op->cols + tile.col;
        b.ahead = g.ahead;
        b.p = op->p + g.row;
        size_t j = 0;
        for (; j + STEP <= tile.cols; j += STEP)
            backproject_vectors(&b, j, BACK_VECTORS, TW_LANES);
        for (; j < tile.cols; j += TW_LANES)
            backproject_vectors(&b, j, 1, tw_min(tile.cols - j, TW_LANES));
    }
}
