#include "base/system.h"

#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "base/mix.h"

uint64_t tw_now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return ((uint64_t)now.tv_sec + 1) * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

uint64_t tw_random_u64(void)
{
    uint64_t value;
    if (getrandom(&value, sizeof value, GRND_NONBLOCK) == sizeof value)
        return value;
    return tw_mix(tw_now_us(), (uint64_t)getpid());
}
