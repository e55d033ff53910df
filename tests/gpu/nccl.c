#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/system.h"
#include "tests/gpu/check.h"
#include "tests/node/collectives.h"

enum { TIMEOUT_MS = 100 * 1000 };

static tw_status be_member(const char *key, uint32_t rank, uint32_t size, tw_error *err)
{
    static const atomic_bool never = false;
    static const collectives_plan plan = {TW_ON_DEVICE, 100003};
    member self = {
        .config = {.key = key,
                   .local_rank = rank,
                   .size = size,
                   .timeout_ms = TIMEOUT_MS,
                   .interrupted = &never},
        .argument = &plan,
    };
    char name[32];
    snprintf(name, sizeof name, "cuda:%u", rank);
    TW_TRY(tw_device_open(name, 1, &self.config.device, err));
    tw_status status = tw_node_create(&self.config, &self.node, err);
    if (status == TW_OK)
        status = check_collectives(&self, err);
    tw_node_destroy(self.node, status == TW_OK ? NULL : err);
    tw_device_close(self.config.device);
    return status;
}

tw_status check_nccl(uint32_t gpus, tw_error *err)
{
    char key[64];
    snprintf(key, sizeof key, "gpu-check-%llx", (unsigned long long)tw_random_u64());
    for (uint32_t rank = 0; rank < gpus; rank++) {
        if (fork() == 0) {
            tw_status status = be_member(key, rank, gpus, err);
            if (status != TW_OK)
                fprintf(stderr, "gpu_check: rank %u: %s\n", rank, err->message);
            _exit(status != TW_OK);
        }
    }
    uint32_t passed = 0;
    for (int result; wait(&result) > 0;)
        passed += result == 0;
    if (passed < gpus)
        return tw_fail(err, TW_UNAVAILABLE, "%u of %u members failed", gpus - passed, gpus);
    return TW_OK;
}
