/* kernels/orth.c: orthonormal columns, and the other functions of kernels/host.h on whole factors.
 */
#include <math.h>
#include <string.h>

#include "base/mix.h"
#include "base/sizes.h"
#include "kernels/cpu/set.h"

/* Scratch holds either a copy of the factor in double and one number for each column, or the work
 * area of combine() and two square matrices. */
size_t tw_factor_scratch_bytes(uint32_t length, uint32_t rank)
{
    size_t rows = tw_max(tw_round_up(length, 16) + 1, 16 + 2 * (size_t)rank);
    return tw_round_up(rows * rank * sizeof(double), 64);
}

static double *square_matrix(void *scratch, size_t rank, size_t index)
{
    return (double *)scratch + 16 * rank + index * rank * rank;
}

/* Given the lower half of gram = A^T A = L L^T, finds the lower half of inverse = L^-1, so that
 * A L^-T is orthonormal. Overwrites `gram` with L, but for the diagonal.
 *
 * Row j of the inverse builds a unit vector from A's columns. If the parts are 10^4 times as long
 * as their sum, the rounding of the Gram matrix reaches 10^-8 of the result, and this gives up.
 * That covers a small pivot, and also the matrices that are nearly singular without having one. */
static bool invert_cholesky(double *gram, double *inverse, size_t rank)
{
    for (size_t j = 0; j < rank; j++) {
        double *row = gram + j * rank;
        double *out = inverse + j * rank;
        double pivot = row[j];
        /* From the right, so that each L[j][k] overwrites a product that is no longer needed. */
        for (size_t k = j; k-- > 0;) {
            double sum = 0;
            for (size_t i = 0; i <= k; i++)
                sum += inverse[k * rank + i] * row[i];
            row[k] = sum;
            pivot -= sum * sum;
        }
        if (!(pivot > 0 && isfinite(pivot)))
            return false;

        memset(out, 0, j * sizeof *out);
        out[j] = 1;
        for (size_t k = 0; k < j; k++)
            for (size_t i = 0; i <= k; i++)
                out[i] -= row[k] * inverse[k * rank + i];
        double scale = 1 / sqrt(pivot);
        double parts = 0;
        for (size_t i = 0; i <= j; i++) {
            out[i] *= scale;
            parts += out[i] * out[i] * gram[i * rank + i];
        }
        if (!(parts < 1e8))
            return false;
    }
    return true;
}

/* Makes column `count` of `columns` a unit vector that is orthogonal to those before it, by
 * classical Gram-Schmidt, twice. Fails if it has no direction of its own. */
static bool orth_column(const tw_kernels *kernels, double *columns, size_t stride, size_t count,
                        double *overlaps)
{
    double *column = columns + count * stride;
    double before = kernels->dot(column, column, stride);
    if (!(before > 0 && isfinite(before)))
        return false;
    for (int pass = 0; pass < 2; pass++) {
        for (size_t k = 0; k < count; k++)
            overlaps[k] = kernels->dot(columns + k * stride, column, stride);
        for (size_t k = 0; k < count; k++)
            kernels->add_multiple(column, columns + k * stride, -overlaps[k], stride);
    }
    /* Relative: what is left under 10^-6 of the column's length is fp32 rounding. */
    double after = kernels->dot(column, column, stride);
    if (!(after > 1e-12 * before))
        return false;
    double scale = 1 / sqrt(after);
    for (size_t i = 0; i < stride; i++)
        column[i] *= scale;
    return true;
}

static void orth_by_columns(const tw_kernels *kernels, tw_factor factor, uint64_t seed,
                            double *columns)
{
    /* A random column fails about once in 10^5 at worst, unless the rank exceeds the length. */
    enum { ATTEMPTS = 16 };
    size_t stride = tw_round_up(factor.length, 16);
    double *overlaps = columns + factor.rank * stride;
    for (size_t k = 0; k < factor.rank; k++) {
        float *values = tw_factor_column(factor, k);
        double *column = columns + k * stride;
        for (size_t i = 0; i < stride; i++)
            column[i] = values[i];
        for (size_t attempt = 0;
             attempt < ATTEMPTS && !orth_column(kernels, columns, stride, k, overlaps); attempt++) {
            uint64_t stream = tw_mix(seed, k * ATTEMPTS + attempt);
            for (size_t i = 0; i < stride; i++)
                column[i] = i < factor.length ? tw_mix_uniform(stream, i) : 0;
        }
        for (size_t i = 0; i < factor.length; i++)
            values[i] = (float)column[i];
    }
}

void tw_factor_orth(const tw_kernels *kernels, tw_factor factor, uint64_t seed, void *scratch)
{
    double *gram = square_matrix(scratch, factor.rank, 0);
    double *inverse = square_matrix(scratch, factor.rank, 1);
    kernels->gram(factor, factor, true, gram);
    if (invert_cholesky(gram, inverse, factor.rank))
        kernels->combine(factor, factor, inverse, true, scratch);
    else
        orth_by_columns(kernels, factor, seed, scratch);
}

void tw_factor_dither(const tw_kernels *kernels, tw_factor factor, uint64_t seed, float amplitude)
{
    float bound = (float)(amplitude / sqrt(factor.length));
    for (size_t k = 0; k < factor.rank; k++)
        kernels->add_noise(tw_factor_column(factor, k), factor.length, tw_mix(~seed, k), bound);
}

void tw_factor_deflate(const tw_kernels *kernels, tw_factor y, tw_factor basis, void *scratch)
{
    double *weights = square_matrix(scratch, y.rank, 0);
    kernels->gram(y, basis, false, weights);
    for (size_t i = 0; i < (size_t)y.rank * y.rank; i++)
        weights[i] = -weights[i];
    kernels->combine(y, basis, weights, false, scratch);
}

double tw_factor_product_squares(const tw_kernels *kernels, tw_factor p, tw_factor q, void *scratch)
{
    /* |p q^T|^2 = trace((p^T p) (q^T q)), and both are symmetric. */
    double *of_p = square_matrix(scratch, p.rank, 0);
    double *of_q = square_matrix(scratch, p.rank, 1);
    kernels->gram(p, p, true, of_p);
    kernels->gram(q, q, true, of_q);
    double sum = 0;
    for (size_t j = 0; j < p.rank; j++)
        for (size_t k = 0; k <= j; k++)
            sum += (k < j ? 2 : 1) * of_p[j * p.rank + k] * of_q[j * p.rank + k];
    return sum < 0 && isfinite(sum) ? 0 : fabs(sum);
}
