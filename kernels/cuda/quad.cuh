/* kernels/cuda/quad.cuh: four neighbouring elements, the unit in which threads work. */
#pragma once
#include "kernels/cuda/launch.cuh"

struct alignas(16) quad {
    float at[4];
};

TW_DEVICE quad load_wide(const float *aligned)
{
    const float4 wide = *global(reinterpret_cast<const float4 *>(aligned));
    return {{wide.x, wide.y, wide.z, wide.w}};
}

TW_DEVICE void store_wide(float *aligned, quad value)
{
    *global(reinterpret_cast<float4 *>(aligned)) = {value.at[0], value.at[1], value.at[2],
                                                    value.at[3]};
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
