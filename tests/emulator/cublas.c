/* tests/emulator/cublas.c: the matrix product, column-major, on the default stream. */
#include <cublas_v2.h>
#include <stdlib.h>

#include "tests/emulator/emulator.h"

struct cublasContext {
    int device;
};

/* Element (i, j) is at values[i * down + j * across]. */
typedef struct {
    const float *values;
    size_t down, across;
} matrix;

typedef struct {
    matrix a, b;
    float *c;
    size_t m, n, k, ldc;
    float alpha, beta;
} product;

const char *cublasGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_INVALID_VALUE ? "an invalid argument"
                                                 : "an emulated call failed";
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle)
{
    *handle = malloc(sizeof **handle);
    if (!*handle)
        return CUBLAS_STATUS_ALLOC_FAILED;
    cudaGetDevice(&(*handle)->device);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle)
{
    free(handle);
    return CUBLAS_STATUS_SUCCESS;
}

static bool run_product(void *argument)
{
    const product *work = argument;
    const matrix a = work->a, b = work->b;
    for (size_t j = 0; j < work->n; j++) {
        for (size_t i = 0; i < work->m; i++) {
            float sum = 0, *out = &work->c[i + j * work->ldc];
            for (size_t l = 0; l < work->k; l++)
                sum += a.values[i * a.down + l * a.across] * b.values[l * b.down + j * b.across];
            *out = work->alpha * sum + (work->beta == 0 ? 0 : work->beta * *out);
        }
    }
    return true;
}

/* Checks a matrix that is rows x cols after `op`. */
static bool describe(matrix *out, const float *values, cublasOperation_t op, int rows, int cols,
                     int leading)
{
    bool plain = op == CUBLAS_OP_N;
    int height = plain ? rows : cols, width = plain ? cols : rows;
    if (rows < 1 || cols < 1 || leading < height)
        return false;
    if (!tw_emulator_is_device_memory(values,
                                      ((size_t)leading * (width - 1) + height) * sizeof *values))
        tw_emulator_die("cublasSgemm: a matrix of %d x %d is not in device memory", rows, cols);
    *out = (matrix){values, plain ? 1 : leading, plain ? leading : 1};
    return true;
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                              int m, int n, int k, const float *alpha, const float *a, int lda,
                              const float *b, int ldb, const float *beta, float *c, int ldc)
{
    int device = -1;
    cudaGetDevice(&device);
    if (handle->device != device)
        tw_emulator_die("cublasSgemm: the handle's device is not the current one");
    product work = {.c = c, .m = m, .n = n, .k = k, .ldc = ldc, .alpha = *alpha, .beta = *beta};
    matrix out;
    if (!describe(&work.a, a, op_a, m, k, lda) || !describe(&work.b, b, op_b, k, n, ldb) ||
        !describe(&out, c, CUBLAS_OP_N, m, n, ldc))
        return CUBLAS_STATUS_INVALID_VALUE;
    return tw_emulator_enqueue(NULL, run_product, &work, sizeof work) == cudaSuccess
               ? CUBLAS_STATUS_SUCCESS
               : CUBLAS_STATUS_EXECUTION_FAILED;
}
