#pragma once

#include "common.cuh"
#include "overlap.h"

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

// What the kernels take a card to be. Tests make a large card act as a smaller or an older one:
//   GGML_CUDA_STREAM_SMS=N       has N multiprocessors
//   GGML_CUDA_STREAM_KIB=99      has 99 KiB of shared memory, as an RTX 50 does
//   GGML_CUDA_STREAM_PORTABLE=1  has that and cannot overlap launches either, as an RTX 30 or 40
struct ggml_cuda_card {
    int  nsm;
    int  shared;   // bytes that a block may have
    bool overlaps; // a kernel may start before the one ahead of it has ended
    bool bulk;     // it also has bulk copies, and room for two blocks with full rings on an SM
};

static inline ggml_cuda_card ggml_cuda_card_of(const int device) {
    const auto setting = [](const char * name) { return getenv(name) ? atoi(getenv(name)) : 0; };

    static const bool portable = setting("GGML_CUDA_STREAM_PORTABLE") != 0;
    static const int  nsm      = setting("GGML_CUDA_STREAM_SMS");
    static const int  kib      = portable ? 99 : setting("GGML_CUDA_STREAM_KIB");

    const auto & info = ggml_cuda_info().devices[device];

    ggml_cuda_card card;
    card.nsm    = nsm > 0 ? nsm : info.nsm;
    card.shared = kib > 0 ? std::min<int>(info.smpbo, std::clamp(kib, 99, 1024)*1024) : info.smpbo;

    // Without code for the GPU's own generation, the driver may compile the PTX of one before Hopper.
    card.overlaps = !portable && CUDART_VERSION >= 12000 && GGML_CUDA_CC_IS_NVIDIA(info.cc) && info.cc >= GGML_CUDA_CC_HOPPER &&
        ggml_cuda_highest_compiled_arch(info.cc)/100 == info.cc/100;
    card.bulk = card.overlaps && card.shared >= 200*1024 && info.cc < GGML_CUDA_CC_BLACKWELL;
    return card;
}

// Launch a kernel that does part of its work before ggml_cuda_pdl_sync. Without overlap it starts after all earlier work.
//
// Any number of earlier kernels may still be running until that wait. So before it, a kernel writes no global memory,
// and reads only what no unfinished launch writes: constants, what only this launch changes in the graph, or what an
// earlier launch waited for before it let the next one start. Pool memory may still belong to the launch ahead.
template <auto kernel, typename Args>
static void ggml_cuda_launch_early(
        ggml_backend_cuda_context & ctx, const dim3 grid, const dim3 block, const size_t shmem, const bool overlap, const Args & args) {
    static bool prepared[GGML_CUDA_MAX_DEVICES] = {};

    const ggml_cuda_card card = ggml_cuda_card_of(ctx.device);

    if (!prepared[ctx.device]) {
        cudaFuncAttributes attributes;
        CUDA_CHECK(cudaFuncGetAttributes(&attributes, kernel));
        CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
            card.shared - attributes.sharedSizeBytes));

        // kernels share an SM only if they divide its L1 in the same way
        if (card.bulk) {
            CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
        }
        prepared[ctx.device] = true;
    }

    if (overlap && card.overlaps) {
        ggml_cuda_overlap_barred = false;
        ggml_cuda_kernel_launch(kernel, ggml_cuda_kernel_launch_params(grid, block, shmem, ctx.stream()), args);
    } else {
        kernel<<<grid, block, shmem, ctx.stream()>>>(args);
        CUDA_CHECK(cudaGetLastError());
    }
    ggml_cuda_overlap_barred = true;
}
