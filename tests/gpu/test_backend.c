/* thinwire-worker's GPU back end, on the emulator, against its CPU back end. */
#include <dlfcn.h>

#include "base/mix.h"
#include "tests/emulator/emulator.h"
#include "tests/test.h"
#include "worker/app/backend.h"

/* No two sizes are equal, so that a swapped one shows, and the results take several blocks. */
enum { ROWS = 19, COLS = 301, INNER = 7, ROOM = ROWS * COLS, ARRAYS = 4 };

static tw_backend *open_gpu(uint32_t local_rank)
{
    tw_error err;
    void *symbol = dlsym(dlopen(PLUGIN_FOLDER "/" TW_BACKEND_PLUGIN, RTLD_NOW), TW_BACKEND_ENTRY);
    assert_non_null(symbol);
    tw_backend_open_fn *entry;
    memcpy(&entry, &symbol, sizeof entry);
    tw_backend *backend = NULL;
    assert_ok(entry(local_rank, 1, &backend, &err));
    return backend;
}

/* One layer forward and back. `variant` picks the transpositions and the ReLU. */
static void run_layer(tw_backend *backend, unsigned variant, float host[ARRAYS][ROOM])
{
    tw_error err;
    const tw_backend_ops *ops = backend->ops;
    float *arrays[ARRAYS];
    for (size_t k = 0; k < ARRAYS; k++) {
        for (size_t i = 0; i < ROOM; i++)
            host[k][i] = tw_mix_uniform(k, i);
        arrays[k] = ops->alloc(backend, ROOM);
        assert_ok(ops->upload(backend, arrays[k], host[k], ROOM, &err));
    }
    tw_product product = {arrays[0], arrays[1], arrays[2],   ROWS,
                          COLS,      INNER,     variant & 1, variant & 2};
    ops->multiply(backend, &product);
    ops->activate(backend, arrays[0], arrays[3], ROWS, COLS, variant & 4);
    ops->mask(backend, arrays[1], arrays[2], ROOM - 1);
    ops->sum_rows(backend, arrays[3], arrays[1], ROWS, COLS);
    for (size_t k = 0; k < ARRAYS; k++) {
        assert_ok(ops->download(backend, host[k], arrays[k], ROOM, &err));
        ops->free(backend, arrays[k]);
    }
}

static void every_operation_agrees_with_the_cpu(void **state)
{
    (void)state;
    static float got[ARRAYS][ROOM], want[ARRAYS][ROOM];
    tw_error err;
    tw_backend *gpu = open_gpu(6), *cpu;
    assert_string_equal(gpu->device, "cuda:2");
    assert_ok(tw_backend_open_cpu(1, &cpu, &err));
    for (unsigned variant = 0; variant < 8; variant++) {
        run_layer(gpu, variant, got);
        run_layer(cpu, variant, want);
        for (size_t k = 0; k < ARRAYS; k++)
            for (size_t i = 0; i < ROOM; i++)
                assert_near(got[k][i], want[k][i], 1e-5);
    }
    tw_backend_close(gpu);
    tw_backend_close(cpu);
}

static void a_failed_launch_is_reported_by_the_next_copy(void **state)
{
    (void)state;
    tw_error err;
    tw_backend *gpu = open_gpu(0);
    float host, *array = gpu->ops->alloc(gpu, 1);
    tw_emulator_fail_call(1);
    gpu->ops->mask(gpu, array, array, 1);
    assert_fails(gpu->ops->download(gpu, &host, array, 1, &err), TW_UNAVAILABLE,
                 "cuda:0: launching a kernel");
    gpu->ops->free(gpu, array);
    tw_backend_close(gpu);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operation_agrees_with_the_cpu),
        cmocka_unit_test(a_failed_launch_is_reported_by_the_next_copy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
