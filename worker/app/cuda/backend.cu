/* The built-in models' arithmetic on a GPU: cuBLAS and three small kernels, all on the legacy
 * default stream. thinwire-worker loads this as a plugin. */
#include <cublas_v2.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/launch.cuh"

extern "C" {
#include "worker/app/backend.h"

TW_API tw_backend_open_fn tw_backend_plugin_open;
}

/* cuBLAS is hundreds of MB, so it is loaded only once a GPU has been found. */
static struct {
    decltype(&cublasCreate_v2) create;
    decltype(&cublasDestroy_v2) destroy;
    decltype(&cublasSgemm_v2) multiply;
    decltype(&cublasGetStatusString) describe;
} cublas;

template <class Function> static bool find(void *library, const char *name, Function *function)
{
    *function = reinterpret_cast<Function>(dlsym(library, name));
    return *function != nullptr;
}

static tw_status load_cublas(tw_error *err)
{
    char name[32];
    snprintf(name, sizeof name, "libcublas.so.%d", CUBLAS_VER_MAJOR);
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library && find(library, "cublasCreate_v2", &cublas.create) &&
        find(library, "cublasDestroy_v2", &cublas.destroy) &&
        find(library, "cublasSgemm_v2", &cublas.multiply) &&
        find(library, "cublasGetStatusString", &cublas.describe))
        return TW_OK;
    return tw_fail(err, TW_UNAVAILABLE, "the models need cuBLAS on a GPU: %s", dlerror());
}

struct gpu_backend {
    tw_backend base;
    cublasHandle_t blas;
    tw_error failure; /* the first one */
};

static gpu_backend *self_of(tw_backend *backend)
{
    return reinterpret_cast<gpu_backend *>(backend);
}

static void note(tw_backend *backend, const char *doing, const char *reason)
{
    tw_error *failure = &self_of(backend)->failure;
    if (failure->status == TW_OK)
        tw_error_set(failure, TW_UNAVAILABLE, "%s: %s: %s", backend->device, doing, reason);
}

static void check(tw_backend *backend, const char *doing, cudaError_t result)
{
    if (result != cudaSuccess)
        note(backend, doing, cudaGetErrorString(result));
}

static void check(tw_backend *backend, const char *doing, cublasStatus_t result)
{
    if (result != CUBLAS_STATUS_SUCCESS)
        note(backend, doing, cublas.describe(result));
}

static tw_status report(tw_backend *backend, tw_error *err)
{
    const tw_error *failure = &self_of(backend)->failure;
    return failure->status == TW_OK ? TW_OK : tw_fail(err, failure->status, "%s", failure->message);
}

static void destroy(tw_backend *backend)
{
    if (self_of(backend)->blas)
        cublas.destroy(self_of(backend)->blas);
    free(backend);
}

static float *alloc_array(tw_backend *backend, size_t count)
{
    const size_t bytes = tw_max(count, 1) * sizeof(float);
    void *array = nullptr;
    if (cudaMalloc(&array, bytes) != cudaSuccess)
        return nullptr;
    check(backend, "clearing an array", cudaMemsetAsync(array, 0, bytes, nullptr));
    return static_cast<float *>(array);
}

static void free_array(tw_backend *backend, float *array)
{
    check(backend, "freeing an array", cudaFree(array));
}

static tw_status upload(tw_backend *backend, float *to, const float *host, size_t count,
                        tw_error *err)
{
    check(backend, "copying to the GPU",
          cudaMemcpy(to, host, count * sizeof *to, cudaMemcpyHostToDevice));
    return report(backend, err);
}

static tw_status download(tw_backend *backend, float *host, const float *from, size_t count,
                          tw_error *err)
{
    check(backend, "copying from the GPU",
          cudaMemcpy(host, from, count * sizeof *from, cudaMemcpyDeviceToHost));
    return report(backend, err);
}

/* cuBLAS is column-major, so it sees each matrix transposed, and is asked for out^T = b^T a^T. */
static void multiply(tw_backend *backend, const tw_product *product)
{
    const float one = 1, zero = 0;
    const int rows = (int)product->rows, cols = (int)product->cols, inner = (int)product->inner;
    const bool flip_a = product->a_transposed, flip_b = product->b_transposed;
    check(backend, "multiplying matrices",
          cublas.multiply(self_of(backend)->blas, flip_b ? CUBLAS_OP_T : CUBLAS_OP_N,
                          flip_a ? CUBLAS_OP_T : CUBLAS_OP_N, cols, rows, inner, &one, product->b,
                          flip_b ? inner : cols, product->a, flip_a ? rows : inner, &zero,
                          product->out, cols));
}

TW_DEVICE size_t my_index()
{
    return (size_t)blockIdx.x * THREADS + threadIdx.x;
}

template <class Kernel, class... Arguments>
static void for_each_index(tw_backend *backend, size_t count, Kernel kernel, Arguments... arguments)
{
    if (count > 0)
        check(backend, "launching a kernel",
              launch(kernel, (uint32_t)tw_div_up(count, THREADS), nullptr, count, arguments...));
}

static __global__ void activate_kernel(size_t count, float *x, const float *bias, uint32_t cols,
                                       bool relu)
{
    const size_t i = my_index();
    if (i < count) {
        const float sum = x[i] + bias[i % cols];
        x[i] = relu && sum < 0 ? 0 : sum;
    }
}

static void activate(tw_backend *backend, float *x, const float *bias, uint32_t rows, uint32_t cols,
                     bool relu)
{
    for_each_index(backend, (size_t)rows * cols, activate_kernel, x, bias, cols, relu);
}

static __global__ void mask_kernel(size_t count, float *delta, const float *activation)
{
    const size_t i = my_index();
    if (i < count && !(activation[i] > 0))
        delta[i] = 0;
}

static void mask(tw_backend *backend, float *delta, const float *activation, size_t count)
{
    for_each_index(backend, count, mask_kernel, delta, activation);
}

static __global__ void sum_rows_kernel(size_t cols, float *out, const float *x, uint32_t rows)
{
    const size_t col = my_index();
    if (col >= cols)
        return;
    float sum = 0;
    for (size_t row = 0; row < rows; row++)
        sum += x[row * cols + col];
    out[col] = sum;
}

static void sum_rows(tw_backend *backend, float *out, const float *x, uint32_t rows, uint32_t cols)
{
    for_each_index(backend, cols, sum_rows_kernel, out, x, rows);
}

tw_status tw_backend_plugin_open(uint32_t local_rank, uint32_t local_size, tw_backend **backend,
                                 tw_error *err)
{
    static const tw_backend_ops ops = {destroy,  alloc_array, free_array, upload,  download,
                                       multiply, activate,    mask,       sum_rows};
    int count = 0;
    TW_TRY(tw_gpu_count(&count, err));
    /* A launcher that shows each worker only its own GPU numbers that one 0. */
    const bool shown_its_own = count == 1 && getenv("CUDA_VISIBLE_DEVICES");
    if (local_size > (uint32_t)count && !shown_its_own)
        return tw_fail(err, TW_UNAVAILABLE, "a node of %u workers needs as many GPUs, and has %d",
                       local_size, count);
    TW_TRY(load_cublas(err));
    const int ordinal = (int)(local_rank % count);

    auto *self = static_cast<gpu_backend *>(calloc(1, sizeof(gpu_backend)));
    if (!self)
        return tw_no_memory(err);
    tw_backend *opened = &self->base;
    opened->ops = &ops;
    snprintf(opened->device, sizeof opened->device, "cuda:%d", ordinal);
    check(opened, "selecting the device", cudaSetDevice(ordinal));
    if (self->failure.status == TW_OK)
        check(opened, "starting cuBLAS", cublas.create(&self->blas));

    const tw_status status = report(opened, err);
    if (status == TW_OK)
        *backend = opened;
    else
        destroy(opened);
    return status;
}
