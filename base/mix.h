/* base/mix.h: counter-based random numbers, the same on every machine. */
#pragma once
#include <stdint.h>

/* Value number `index` of the splitmix64 sequence that starts at `seed`. */
static inline uint64_t tw_mix(uint64_t seed, uint64_t index)
{
    uint64_t z = seed + (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return z ^ z >> 31;
}

/* Uniform in [-1, 1), and exact in fp32. */
static inline float tw_mix_uniform(uint64_t seed, uint64_t index)
{
    return (float)(int32_t)(tw_mix(seed, index) >> 40) * 0x1p-23F - 1.0F;
}
