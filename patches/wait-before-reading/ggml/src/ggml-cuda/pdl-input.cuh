#pragma once

#include "common.cuh"

// Call this after ggml_cuda_pdl_sync on a pointer that goes to a helper with __restrict__ parameters, such as
// ggml_cuda_memcpy_1. Such a helper lets the compiler treat the memory as constant, and load it before the wait.
// The compiler cannot see where the returned pointer leads, so its loads stay where they are written.
template <typename T>
static __device__ __forceinline__ const T * ggml_cuda_pdl_input(const T * pointer) {
#if defined(GGML_CUDA_USE_PDL) && __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
    asm volatile("" : "+l"(pointer) : : "memory");
#endif
    return pointer;
}
