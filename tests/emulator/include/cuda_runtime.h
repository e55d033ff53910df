/* Stands in for CUDA's header of this name, so that a C++ compiler builds .cu files unchanged.
 * Kernels must be launched with cudaLaunchKernelEx() on a one-dimensional grid, and their shared
 * memory must have a fixed size. */
#pragma once
#include "tests/emulator/emulator.h"

#ifdef __cplusplus
#include <math.h>
#include <string.h>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __builtin_assume(fact) ((fact) ? (void)0 : tw_emulator_die("not true: %s", #fact))

#define threadIdx (tw_emulator_place.thread)
#define blockIdx (tw_emulator_place.block)

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) uint2 {
    unsigned x, y;
};

struct cudaLaunchConfig_t {
    unsigned gridDim, blockDim;
    cudaStream_t stream;
};

inline unsigned __float_as_uint(float value)
{
    return __builtin_bit_cast(unsigned, value);
}

/* Looking a pointer up is slow, so a block's first thread does it for all. */
inline bool __isGlobal(const void *pointer)
{
    return threadIdx.x != 0 || tw_emulator_is_device_memory(pointer, 0);
}

inline void __syncthreads(int line = __builtin_LINE())
{
    tw_emulator_barrier(line);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE())
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = tw_emulator_shuffle(mask, bits, (threadIdx.x ^ flip) % 32, line);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments... arguments)
{
    const auto call = [=] { kernel(arguments...); };
    const auto body = [](const void *copy) { (*static_cast<decltype(&call)>(copy))(); };
    return tw_emulator_launch(config->stream, config->gridDim, config->blockDim, body, &call,
                              sizeof call);
}
#endif
