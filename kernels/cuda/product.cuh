/* kernels/cuda/product.cuh: tiles of p q^T, formed in registers.
 *
 * A block's tile is WARPS * ROWS rows by TILE_COLS columns. A warp has ROWS whole rows of it, and
 * each lane one quad of each. */
#pragma once
#include "kernels/cuda/tile.cuh"

constexpr uint32_t TILE_COLS = 4 * WARP;

template <int ROWS> struct product_tile {
    uint32_t first_row, first_col;

    static size_t count(uint32_t rows, uint32_t cols)
    {
        return tw_div_up(rows, WARPS * ROWS) * tw_div_up(cols, TILE_COLS);
    }

    __device__ product_tile(uint32_t block, uint32_t cols)
    {
        const uint32_t across = (cols + TILE_COLS - 1) / TILE_COLS;
        first_row = block / across * WARPS * ROWS;
        first_col = block % across * TILE_COLS;
    }

    __device__ patch<ROWS> mine(uint32_t cols, size_t elements) const
    {
        return {first_row + warp_index() * ROWS, first_col + 4 * lane_index(), cols, elements};
    }

    /* Adds this thread's patch of p q^T to `sums`: one fused multiply-add per column of the
     * factors, in their order, as on the CPU. The whole block calls it. */
    __device__ __forceinline__ void add(quad (&sums)[ROWS], const factor p, const factor q) const
    {
        __shared__ quad p_tile[RANKS][WARPS * ROWS / 4];
        __shared__ quad q_tile[RANKS][WARP];
        for (uint32_t first_rank = 0; first_rank < p.rank; first_rank += RANKS) {
            const tile_part<WARPS * ROWS / 4> p_part(p, first_rank, first_row);
            const tile_part<WARP> q_part(q, first_rank, first_col);
            if (first_rank > 0)
                __syncthreads();
            p_part.put(p_tile);
            q_part.put(q_tile);
            __syncthreads();
            TW_UNROLL
            for (int k = 0; k < RANKS; k++) {
                if (first_rank + k >= p.rank)
                    break;
                const quad across = q_tile[k][lane_index()];
                const float *down = reinterpret_cast<float *>(p_tile[k]) + warp_index() * ROWS;
                TW_UNROLL
                for (int i = 0; i < ROWS; i++)
                    sums[i] = fused(across, down[i], sums[i]);
            }
        }
    }
};
