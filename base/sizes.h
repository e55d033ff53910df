/* base/sizes.h: arithmetic on counts. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define TW_COUNT(array) (sizeof(array) / sizeof *(array))
#define TW_KIB ((size_t)1 << 10)
#define TW_MIB ((size_t)1 << 20)

static inline uint64_t tw_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t tw_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t tw_div_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit;
}

static inline uint64_t tw_round_up(uint64_t value, uint64_t unit)
{
    return tw_div_up(value, unit) * unit;
}
