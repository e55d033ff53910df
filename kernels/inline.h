/* kernels/inline.h: marks a function that is always inlined, on the host or on a GPU. */
#pragma once

#ifdef __CUDACC__
#define TW_INLINE static __host__ __device__ __forceinline__
#else
#define TW_INLINE static inline __attribute__((always_inline, unused))
#endif
