/* Stands in for CUDA's header of this name: conversions to and from IEEE half precision. */
#pragma once
#include <cuda_runtime.h>

#include "kernels/scalar.h"

struct __half {
    unsigned short bits;
};

inline __half __ushort_as_half(unsigned short bits)
{
    return {bits};
}

inline unsigned short __half_as_ushort(__half value)
{
    return value.bits;
}

inline float __half2float(__half value)
{
    return tw_from_f16(value.bits);
}

inline __half __float2half_rn(float value)
{
    return {tw_to_f16(value)};
}
