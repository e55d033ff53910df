/* kernels/cpu/product.h: the passes that use p q^T, in SIMD.
 *
 * The product is formed PRODUCT_ROWS x PRODUCT_VECTORS at a time, in registers, and used at once.
 * The padding of the factors covers a short last group and a short last vector. */
#pragma once
#include "kernels/cpu/formulas.h"
#include "kernels/cpu/groups.h"

enum { PRODUCT_COLS = PRODUCT_VECTORS * TW_LANES };
_Static_assert(16 % PRODUCT_ROWS == 0, "a group must end within the padding of p");

typedef struct {
    const float *p, *q;
    size_t p_stride, q_stride, rank;
} factors;

typedef tw_real product[PRODUCT_ROWS][PRODUCT_VECTORS];

TW_INLINE factors factors_of(const float *p, const float *q, size_t rows, size_t cols, size_t rank)
{
    return (factors){p, q, tw_factor_stride(rows), tw_factor_stride(cols), rank};
}

TW_INLINE void multiply(product sums, const factors *f, size_t row, size_t col, size_t vectors)
{
    UNROLLED
    for (size_t n = 0; n < PRODUCT_ROWS * vectors; n++)
        sums[n / vectors][n % vectors] = tw_splat(0);
    const float *p = f->p + row;
    const float *q = f->q + col;
    for (size_t k = 0; k < f->rank; k++, p += f->p_stride, q += f->q_stride) {
        tw_real column[PRODUCT_VECTORS];
        UNROLLED
        for (size_t v = 0; v < vectors; v++)
            column[v] = in_register(load(q + v * TW_LANES));
        UNROLLED
        for (size_t n = 0; n < PRODUCT_ROWS * vectors; n++) {
            tw_real *sum = &sums[n / vectors][n % vectors];
            *sum = tw_fma(tw_splat(p[n / vectors]), column[n % vectors], *sum);
        }
    }
}

TW_INLINE void subtract_vectors(float *error, const factors *f, const group *g, size_t col,
                                size_t vectors, size_t lanes)
{
    product sums;
    multiply(sums, f, g->row, col, vectors);
    UNROLLED
    for (size_t r = 0; r < PRODUCT_ROWS; r++) {
        if (r >= g->rows)
            break;
        UNROLLED
        for (size_t v = 0; v < vectors; v++) {
            float *at = error + (g->row + r) * g->matrix_cols + col + v * TW_LANES;
            if (v * TW_LANES % LINE_FLOATS == 0)
                prefetch(at + g->ahead);
            store_some(at, load_some(at, lanes) - sums[r][v], lanes);
        }
    }
}

static void subtract(const tw_matrix_op *op, tw_tile tile)
{
    factors f = factors_of(op->p, op->q, op->rows, op->cols, op->rank);
    float *error = op->error;
    size_t end = tile.col + tile.cols;
    for (group g = first_group(op->rows, op->cols, tile, PRODUCT_ROWS); g.rows; next_group(&g)) {
        size_t col = tile.col;
        for (; col + PRODUCT_COLS <= end; col += PRODUCT_COLS)
            subtract_vectors(error, &f, &g, col, PRODUCT_VECTORS, TW_LANES);
        for (; col < end; col += TW_LANES)
            subtract_vectors(error, &f, &g, col, 1, tw_min(end - col, TW_LANES));
    }
}

/* Packs PRODUCT_ROWS x `cols` of the product into `values`, which has room for a whole one. */
static void form_patch(float *restrict values, const factors *f, size_t row, size_t col,
                       size_t cols)
{
    product sums;
    if (cols == PRODUCT_COLS) {
        multiply(sums, f, row, col, PRODUCT_VECTORS);
        UNROLLED
        for (size_t n = 0; n < (size_t)PRODUCT_ROWS * PRODUCT_VECTORS; n++)
            store(values + n * TW_LANES, sums[n / PRODUCT_VECTORS][n % PRODUCT_VECTORS]);
        return;
    }
    for (size_t j = 0; j < cols; j += TW_LANES) {
        multiply(sums, f, row, col + j, 1);
        UNROLLED
        for (size_t r = 0; r < PRODUCT_ROWS; r++)
            store_some(values + r * cols + j, sums[r][0], tw_min(cols - j, TW_LANES));
    }
}

static void expand(const tw_matrix_op *op, tw_tile tile)
{
    _Alignas(64) float values[PRODUCT_ROWS * PRODUCT_COLS];
    factors f = factors_of(op->p, op->q, op->rows, op->cols, op->rank);
    size_t end = tile.col + tile.cols;
    size_t bytes = tw_dtype_bytes(op->grad_type);
    for (group g = first_group(op->rows, op->cols, tile, PRODUCT_ROWS); g.rows; next_group(&g)) {
        for (size_t col = tile.col; col < end; col += PRODUCT_COLS) {
            size_t cols = tw_min(end - col, PRODUCT_COLS);
            form_patch(values, &f, g.row, col, cols);
            for (size_t r = 0; r < g.rows; r++) {
                char *to = (char *)op->grad + ((g.row + r) * op->cols + col) * bytes;
                for (size_t line = 0; line < cols * bytes; line += 64)
                    prefetch(to + g.ahead * bytes + line);
                convert(to, op->grad_type, values + r * cols, TW_F32, cols, op->grad_scale);
            }
        }
    }
}

/* The patch passes through the first-level cache, so each formula is compiled once, not once for
 * each register of the product. */
static void step_factors(const tw_step_op *op, tw_tile tile)
{
    _Alignas(64) float values[PRODUCT_ROWS * PRODUCT_COLS];
    factors f = factors_of(op->p, op->q, op->rows, op->cols, op->rank);
    patch_fn *apply = patch_fns[op->scalars.formula];
    size_t end = tile.col + tile.cols;
    for (group g = first_group(op->rows, op->cols, tile, PRODUCT_ROWS); g.rows; next_group(&g)) {
        for (size_t col = tile.col; col < end; col += PRODUCT_COLS) {
            patch grads = {values, g.rows, tw_min(end - col, PRODUCT_COLS), g.row * op->cols + col,
                           g.ahead};
            form_patch(values, &f, g.row, col, grads.cols);
            apply(op, &grads);
        }
        for (size_t r = 0; r < g.rows; r++)
            round_weights(op, (g.row + r) * op->cols + tile.col, tile.cols);
    }
}
