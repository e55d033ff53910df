/* worker/app/backend.h: the memory and arithmetic of the built-in models, on one device.
 *
 * Arrays are fp32, row-major and in device memory unless marked "host". Operations run in the
 * order called, but perhaps later; a GPU runs them on the legacy default stream, as the client
 * does. One thread at a time. */
#pragma once
#include "base/error.h"

typedef struct tw_backend tw_backend;

/* out (rows x cols) = a (rows x inner) times b (inner x cols). */
typedef struct {
    float *out;
    const float *a, *b;
    uint32_t rows, cols, inner;
    bool a_transposed, b_transposed; /* what is stored is that matrix's transpose */
} tw_product;

typedef struct {
    void (*destroy)(tw_backend *backend);

    /* Zeroed and 64-byte aligned; NULL if memory ran out. free() accepts NULL. */
    float *(*alloc)(tw_backend *backend, size_t count);
    void (*free)(tw_backend *backend, float *array);

    /* Both are done with the host array when they return, and report any earlier failure. */
    tw_status (*upload)(tw_backend *backend, float *to, const float *host, size_t count,
                        tw_error *err);
    tw_status (*download)(tw_backend *backend, float *host, const float *from, size_t count,
                          tw_error *err);

    void (*multiply)(tw_backend *backend, const tw_product *product);
    /* Adds `bias` to each row of x; then, with `relu`, makes its negative elements zero. */
    void (*activate)(tw_backend *backend, float *x, const float *bias, uint32_t rows, uint32_t cols,
                     bool relu);
    /* Makes delta zero wherever `activation` is not positive. */
    void (*mask)(tw_backend *backend, float *delta, const float *activation, size_t count);
    /* out (cols) = the sum of the rows of x. */
    void (*sum_rows)(tw_backend *backend, float *out, const float *x, uint32_t rows, uint32_t cols);
} tw_backend_ops;

struct tw_backend {
    const tw_backend_ops *ops;
    char device[16]; /* as tw_options.device spells it: "cpu", "cuda:1" */
};

/* Results do not depend on `threads`. */
tw_status tw_backend_open_cpu(unsigned threads, tw_backend **backend, tw_error *err);

/* Opens the GPU of a node's worker number `local_rank`, by calling TW_BACKEND_ENTRY in the plugin
 * TW_BACKEND_PLUGIN, which lies beside libthinwire. */
typedef tw_status tw_backend_open_fn(uint32_t local_rank, uint32_t local_size, tw_backend **backend,
                                     tw_error *err);
tw_backend_open_fn tw_backend_open_cuda;

#define TW_BACKEND_PLUGIN "libthinwire-worker-cuda.so"
#define TW_BACKEND_ENTRY "tw_backend_plugin_open"

static inline void tw_backend_close(tw_backend *backend)
{
    if (backend)
        backend->ops->destroy(backend);
}
