/* kernels/cuda/tile.cuh: factors as kernels see them, and their tiles in shared memory. */
#pragma once
#include "kernels/cuda/quad.cuh"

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
        float4 wide = {};
        /* Columns are aligned and padded with zeros, so every quad is whole. */
        if (first_rank + k < from.rank && first + 4 * j < from.length)
            wide = *global(reinterpret_cast<const float4 *>(
                from.values + (size_t)(first_rank + k) * from.stride + first + 4 * j));
        tile[k][j] = {{wide.x, wide.y, wide.z, wide.w}};
    }
}

/* A thread's share of a row-major matrix: the quad at column `col` of some rows from `row` on. */
struct patch {
    size_t index; /* of its first element */
    uint32_t cols;
    int rows;  /* that the matrix has from `row` on; negative past its end */
    int width; /* of the quad */

    __device__ size_t at(int i) const
    {
        return index + (size_t)i * cols;
    }

    __device__ int count(int i) const
    {
        return i < rows ? width : 0;
    }
};

TW_DEVICE patch patch_at(uint32_t row, uint32_t col, uint32_t rows, uint32_t cols)
{
    return {(size_t)row * cols + col, cols, (int)(rows - row), quad_count(col, cols)};
}
