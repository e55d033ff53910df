/* kernels/cuda/quad.cuh: four neighbouring elements, the unit in which threads reach arrays.
 *
 * A whole, aligned quad is one wide access. Any other goes element by element, so a thread does the
 * same arithmetic whatever the alignment. `count` is how many of the four exist, from 0 to 4;
 * the others read as zero and are not written. */
#pragma once
#include <cuda_fp16.h>

#include "kernels/cuda/launch.cuh"
#include "kernels/scalar.h"

struct alignas(16) quad {
    float at[4];
};

/* How many of the four elements from `index` lie before `end`. */
template <class Index> TW_DEVICE int quad_count(Index index, Index end)
{
    return index >= end ? 0 : end - index < 4 ? (int)(end - index) : 4;
}

TW_DEVICE bool is_whole(const void *address, int count, size_t bytes)
{
    return count == 4 && (uintptr_t)address % bytes == 0;
}

TW_DEVICE quad load_quad(const float *array, size_t index, int count)
{
    quad value = {};
    if (is_whole(array + index, count, sizeof(float4))) {
        const float4 wide = *global(reinterpret_cast<const float4 *>(array + index));
        value = {{wide.x, wide.y, wide.z, wide.w}};
    } else {
        TW_UNROLL
        for (int i = 0; i < 4; i++)
            if (i < count)
                value.at[i] = global(array)[index + i];
    }
    return value;
}

TW_DEVICE void store_quad(float *array, size_t index, int count, quad value)
{
    if (is_whole(array + index, count, sizeof(float4))) {
        *global(reinterpret_cast<float4 *>(array + index)) = {value.at[0], value.at[1], value.at[2],
                                                              value.at[3]};
    } else {
        TW_UNROLL
        for (int i = 0; i < 4; i++)
            if (i < count)
                global(array)[index + i] = value.at[i];
    }
}

/* Loads TW_F32, TW_BF16 or TW_F16 elements for widen(). Converting waits for the load, so kernels
 * start all their loads first. */
TW_DEVICE quad load_raw(const void *array, tw_dtype type, size_t index, int count)
{
    if (type == TW_F32)
        return load_quad(static_cast<const float *>(array), index, count);
    const uint16_t *halves = static_cast<const uint16_t *>(array) + index;
    uint2 pairs = {0, 0};
    if (is_whole(halves, count, sizeof pairs)) {
        pairs = *global(reinterpret_cast<const uint2 *>(halves));
    } else {
        TW_UNROLL
        for (int i = 0; i < 4; i++)
            if (i < count)
                (i < 2 ? pairs.x : pairs.y) |= (uint32_t)global(halves)[i] << i % 2 * 16;
    }
    return {{__uint_as_float(pairs.x), __uint_as_float(pairs.y), 0, 0}};
}

TW_DEVICE quad widen(quad raw, tw_dtype type)
{
    if (type == TW_F32)
        return raw;
    quad value;
    TW_UNROLL
    for (int i = 0; i < 4; i++) {
        const auto bits = (uint16_t)(__float_as_uint(raw.at[i / 2]) >> i % 2 * 16);
        value.at[i] = type == TW_BF16 ? tw_from_bf16(bits) : __half2float(__ushort_as_half(bits));
    }
    return value;
}

/* Rounds to nearest even. */
TW_DEVICE void store_as(void *array, tw_dtype type, size_t index, int count, quad value)
{
    if (type == TW_F32)
        return store_quad(static_cast<float *>(array), index, count, value);
    uint32_t bits[4];
    TW_UNROLL
    for (int i = 0; i < 4; i++)
        bits[i] = type == TW_BF16 ? tw_to_bf16(value.at[i])
                                  : __half_as_ushort(__float2half_rn(value.at[i]));
    uint16_t *halves = static_cast<uint16_t *>(array) + index;
    if (is_whole(halves, count, sizeof(uint2))) {
        *global(reinterpret_cast<uint2 *>(halves)) = {bits[0] | bits[1] << 16,
                                                      bits[2] | bits[3] << 16};
    } else {
        TW_UNROLL
        for (int i = 0; i < 4; i++)
            if (i < count)
                global(halves)[i] = (uint16_t)bits[i];
    }
}

TW_DEVICE quad operator*(quad value, float scale)
{
    return {{value.at[0] * scale, value.at[1] * scale, value.at[2] * scale, value.at[3] * scale}};
}

TW_DEVICE quad operator+(quad a, quad b)
{
    return {{a.at[0] + b.at[0], a.at[1] + b.at[1], a.at[2] + b.at[2], a.at[3] + b.at[3]}};
}

/* a * b + c, rounded once. */
TW_DEVICE quad fused(quad a, float b, quad c)
{
    return {{fmaf(a.at[0], b, c.at[0]), fmaf(a.at[1], b, c.at[1]), fmaf(a.at[2], b, c.at[2]),
             fmaf(a.at[3], b, c.at[3])}};
}

/* sum + a . b */
TW_DEVICE float add_dot(float sum, quad a, quad b)
{
    TW_UNROLL
    for (int i = 0; i < 4; i++)
        sum = fmaf(a.at[i], b.at[i], sum);
    return sum;
}
