/* The NCCL back end, on the CUDA emulator and its NCCL. Nothing here touches a real GPU. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/cuda_loader.h"
#include "tests/emulator/emulator.h"
#include "tests/node/collectives.h"
#include "tests/test.h"
#include "worker/node/nccl_api.h"

static tw_status open_own_gpu(member *self, tw_error *err)
{
    char name[32];
    snprintf(name, sizeof name, "cuda:%u", self->config.local_rank);
    return tw_cuda_open(name, &self->config.device, err);
}

static party *gpu_party(uint32_t size, member_fn *run, const void *argument)
{
    party *p = party_create(size, run, argument);
    for (uint32_t i = 0; i < size; i++)
        p->members[i].prepare = open_own_gpu;
    return p;
}

static tw_status check_on_own_gpu_alone(member *self, tw_error *err)
{
    TW_TRY(check_collectives(self, err));
    if (tw_emulator_count().contexts != UINT64_C(1) << self->config.local_rank)
        return tw_fail(err, TW_INVALID, "another member's GPU was initialised");
    return TW_OK;
}

static void nodes_of_gpus_give_the_right_bits(void **state)
{
    static const collectives_plan on_device = {TW_ON_DEVICE, 20011}, on_host = {TW_ON_HOST, 2000};
    (void)state;
    for (uint32_t size = 1; size <= 4; size++)
        party_check(gpu_party(size, check_on_own_gpu_alone, &on_device), TW_OK, "");
    party_check(gpu_party(2, check_on_own_gpu_alone, &on_host), TW_OK, "");
}

/* `argument` is the fault that the last member's NCCL has, or "differ". */
static tw_status reduce_with_fault(member *self, tw_error *err)
{
    tw_device *gpu = self->config.device;
    size_t count = 100;
    if (self->config.local_rank == self->config.size - 1) {
        setenv("TW_EMULATOR_NCCL_FAULT", self->argument, 1);
        count -= strcmp(self->argument, "differ") == 0;
    }
    float *data = gpu->ops->alloc(gpu, count * sizeof *data);
    tw_status status = tw_node_all_reduce(self->node, TW_ON_DEVICE, (const float *const *)&data, 1,
                                          &data, 1, count, err);
    bool idle = false;
    TW_TRY(gpu->ops->query(gpu, &idle, err));
    return idle ? status : tw_fail(err, TW_INVALID, "the collective still blocks the stream");
}

static void a_fault_inside_nccl_reaches_all_and_frees_the_stream(void **state)
{
    (void)state;
    party_check(gpu_party(3, reduce_with_fault, "kill"), TW_UNAVAILABLE, "rank 6 (process");
    party_check(gpu_party(3, reduce_with_fault, "fail"), TW_UNAVAILABLE,
                "unhandled system error (a planted fault)");
    party_check(gpu_party(3, reduce_with_fault, "differ"), TW_MISMATCH,
                "but rank 6 all-reduces 99 floats");

    party *p = gpu_party(2, reduce_with_fault, "stall");
    p->members[0].config.timeout_ms = 2000;
    party_check(p, TW_UNAVAILABLE, "timed out after 2 s waiting for nccl");
}

static tw_status open_first_gpu(member *self, tw_error *err)
{
    return tw_cuda_open("cuda:0", &self->config.device, err);
}

static void two_members_on_one_gpu_are_refused(void **state)
{
    (void)state;
    party *p = gpu_party(2, NULL, NULL);
    p->members[1].prepare = open_first_gpu;
    party_check(p, TW_UNAVAILABLE, "ncclCommInitRankConfig: invalid usage (Duplicate GPU");
}

/* ---- The stand-in must object to misuse, or the tests above show little ---- */

typedef enum { NONE, SHIFTED, HOST_MEMORY, IN_PROGRESS, ABORTED } misuse;

static void misuse_nccl(misuse how)
{
    tw_nccl_api nccl;
    *(void **)&nccl.get_unique_id = dlsym(RTLD_DEFAULT, "ncclGetUniqueId");
    *(void **)&nccl.comm_init_rank_config = dlsym(RTLD_DEFAULT, "ncclCommInitRankConfig");
    *(void **)&nccl.comm_get_async_error = dlsym(RTLD_DEFAULT, "ncclCommGetAsyncError");
    *(void **)&nccl.comm_abort = dlsym(RTLD_DEFAULT, "ncclCommAbort");
    *(void **)&nccl.all_gather = dlsym(RTLD_DEFAULT, "ncclAllGather");

    tw_nccl_id id;
    tw_nccl_comm *comm;
    tw_nccl_config config = {sizeof config, TW_NCCL_CONFIG_MAGIC, TW_NCCL_VERSION, 0, 0};
    nccl.get_unique_id(&id);
    int result = nccl.comm_init_rank_config(&comm, 1, id, 0, &config);
    while (result == TW_NCCL_IN_PROGRESS && how != IN_PROGRESS)
        nccl.comm_get_async_error(comm, &result);
    if (how == ABORTED)
        nccl.comm_abort(comm);

    char host[16] = "", *data = host;
    if (how != HOST_MEMORY)
        cudaMalloc((void **)&data, sizeof host);
    result = nccl.all_gather(data + (how == SHIFTED), data, 8, TW_NCCL_UINT8, comm, NULL);
    while (result == TW_NCCL_IN_PROGRESS)
        nccl.comm_get_async_error(comm, &result);
}

static void the_emulated_nccl_enforces_its_rules(void **state)
{
    (void)state;
    for (misuse how = NONE; how <= ABORTED; how++) {
        pid_t child = fork();
        if (child == 0) {
            misuse_nccl(how);
            _exit(0);
        }
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(WIFSIGNALED(status) ? WTERMSIG(status) : status, how ? SIGABRT : 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nodes_of_gpus_give_the_right_bits),
        cmocka_unit_test(a_fault_inside_nccl_reaches_all_and_frees_the_stream),
        cmocka_unit_test(two_members_on_one_gpu_are_refused),
        cmocka_unit_test(the_emulated_nccl_enforces_its_rules),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
