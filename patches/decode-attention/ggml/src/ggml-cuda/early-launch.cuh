#pragma once

#include "common.cuh"

// Lets a kernel index its argument where it lies, without a copy for each thread.
#if CUDART_VERSION >= 11070 && (!defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= GGML_CUDA_CC_VOLTA)
#define GGML_CUDA_GRID_CONSTANT __grid_constant__
#else
#define GGML_CUDA_GRID_CONSTANT
#endif

// Makes the compiler work a value out here, before the wait for the kernel ahead, and not where it is used.
template <typename T>
static __device__ __forceinline__ T ggml_cuda_pin(T value) {
    if constexpr (sizeof(T) == 8) {
        asm volatile("" : "+l"(value));
    } else if constexpr (std::is_same_v<T, float>) {
        asm volatile("" : "+f"(value));
    } else {
        asm volatile("" : "+r"(value));
    }
    return value;
}

// Whether kernels may start before the one ahead of them has ended. GGML_CUDA_STREAM_PORTABLE=1 makes a GPU that can do
// so behave like one that cannot, for tests.
static inline bool ggml_cuda_early_launch_available(const int device) {
    static const bool portable = getenv("GGML_CUDA_STREAM_PORTABLE") && atoi(getenv("GGML_CUDA_STREAM_PORTABLE")) != 0;

    const int cc = ggml_cuda_info().devices[device].cc;

    // Two blocks with full rings must fit on an SM, which rules out consumer Blackwell. Without code for the GPU's own
    // generation, the driver may compile the PTX of one before Hopper.
    return !portable && CUDART_VERSION >= 12000 && GGML_CUDA_CC_IS_NVIDIA(cc) && cc >= GGML_CUDA_CC_HOPPER &&
        ggml_cuda_highest_compiled_arch(cc)/100 == cc/100 && ggml_cuda_info().devices[device].smpbo >= 200*1024;
}

// Launch a kernel that does part of its work before ggml_cuda_pdl_sync. Without overlap it starts after all earlier work.
template <auto kernel, typename Args>
static void ggml_cuda_launch_early(
        ggml_backend_cuda_context & ctx, const dim3 grid, const dim3 block, const size_t shmem, const bool overlap, const Args & args) {
    static bool prepared[GGML_CUDA_MAX_DEVICES] = {};

    const bool early = ggml_cuda_early_launch_available(ctx.device);

    if (!prepared[ctx.device]) {
        cudaFuncAttributes attributes;
        CUDA_CHECK(cudaFuncGetAttributes(&attributes, kernel));
        CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
            ggml_cuda_info().devices[ctx.device].smpbo - attributes.sharedSizeBytes));

        // kernels share an SM only if they divide its L1 in the same way
        if (early) {
            CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
        }
        prepared[ctx.device] = true;
    }

    if (overlap && early) {
        ggml_cuda_kernel_launch(kernel, ggml_cuda_kernel_launch_params(grid, block, shmem, ctx.stream()), args);
    } else {
        kernel<<<grid, block, shmem, ctx.stream()>>>(args);
        CUDA_CHECK(cudaGetLastError());
    }
}
