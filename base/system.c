#include "base/system.h"

#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "base/mix.h"

static uint64_t read_us(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

uint64_t tw_now_us(void)
{
    return read_us(CLOCK_MONOTONIC) + 1000000;
}

uint64_t tw_busy_us(void)
{
    return read_us(CLOCK_THREAD_CPUTIME_ID);
}

uint64_t tw_random_u64(void)
{
    uint64_t value;
    if (getrandom(&value, sizeof value, GRND_NONBLOCK) == sizeof value)
        return value;
    return tw_mix(tw_now_us(), (uint64_t)getpid());
}
