/* kernels/cuda/tile.cuh: factors as kernels see them, and their tiles in shared memory. */
#pragma once
#include "kernels/cuda/patch.cuh"

/* Kernels take a factor's columns this many at a time. */
constexpr int RANKS = 16;

struct factor {
    float *values;
    uint32_t length, stride, rank;
};

static inline factor factor_of(const float *values, uint32_t length, uint32_t rank)
{
    return {const_cast<float *>(values), length, (uint32_t)tw_factor_stride(length), rank};
}

/* Fills tile[k][j] with quad j, counted from row `first`, of column first_rank + k; with zeros
 * where the factor has none. The whole block calls it, and needs a barrier on both sides. */
template <int QUADS>
TW_DEVICE void load_tile(quad (&tile)[RANKS][QUADS], const factor &from, uint32_t first_rank,
                         uint32_t first)
{
    constexpr int ROUNDS = (RANKS * QUADS + THREADS - 1) / THREADS;
    TW_UNROLL
    for (int round = 0; round < ROUNDS; round++) {
        const uint32_t place = round * THREADS + threadIdx.x, k = place / QUADS, j = place % QUADS;
        if (k >= RANKS)
            break;
        quad value = {};
        /* Columns are aligned and padded with zeros, so every quad is whole. */
        if (first_rank + k < from.rank && first + 4 * j < from.length)
            value = load_wide(from.values + (size_t)(first_rank + k) * from.stride + first + 4 * j);
        tile[k][j] = value;
    }
}

TW_DEVICE size_t elements_of(const tw_matrix_op &op)
{
    return (size_t)op.rows * op.cols;
}
