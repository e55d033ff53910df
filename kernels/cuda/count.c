/* kernels/cuda/count.c: a file of its own, since thinwire-worker's plugin needs it too. */
#include "kernels/cuda/gpu.h"

tw_status tw_gpu_count(int *count, tw_error *err)
{
    cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaSuccess)
        return TW_OK;
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0)
        return tw_fail(err, TW_UNAVAILABLE, "no GPU: no NVIDIA driver is installed");
    if (result == cudaErrorInsufficientDriver)
        return tw_fail(err, TW_UNAVAILABLE,
                       "no usable GPU: the driver supports CUDA %d.%d, and this build needs %d.0",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    return tw_fail(err, TW_UNAVAILABLE, "no GPU: %s", cudaGetErrorString(result));
}
