/* base/system.h: time and chance. The simulation links its own in place of these. */
#pragma once
#include <stdint.h>

/* Monotonic, and never 0. */
uint64_t tw_now_us(void);

static inline uint64_t tw_now_ms(void)
{
    return tw_now_us() / 1000;
}

/* The processor time that the calling thread has used. */
uint64_t tw_busy_us(void);

/* For ids and tie-breaks; not for secrets. */
uint64_t tw_random_u64(void);
