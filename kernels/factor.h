/* kernels/factor.h: the thin matrices of PowerSGD, in memory and on the wire.
 *
 * A factor of `length` rows and `rank` columns is stored column by column in fp32: element (i, k)
 * is at [k * tw_factor_stride(length) + i]. It is 64-byte aligned, and the padding after each
 * column is zero and stays zero. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "base/wire.h"

/* Users ask for ranks up to TW_MAX_RANK; a one-round step expands factors of twice that. */
enum { TW_MAX_EXPAND_RANK = 2 * TW_MAX_RANK };

/* Columns a multiple of 1 KiB apart would all fall in a few cache sets. */
static inline size_t tw_factor_stride(size_t length)
{
    size_t stride = (length + 15) / 16 * 16;
    return stride % 256 == 0 ? stride + 16 : stride;
}

static inline size_t tw_factor_floats(size_t length, size_t rank)
{
    return tw_factor_stride(length) * rank;
}
