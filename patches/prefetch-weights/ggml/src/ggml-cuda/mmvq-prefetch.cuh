#pragma once

#include "common.cuh"

// A block of mul_mat_vec_q reads a few KB and ends, so it mostly waits for its one round trip to memory. Here each block
// asks L2 for the weights of a block that starts later. The first blocks also ask for the start of the matrix, and with
// PDL they do so while the kernel before them still runs.
struct mmvq_prefetch {
    uint32_t size;   // of a matrix; 0 for no prefetch
    uint32_t window; // how far ahead
    uint32_t chunk;  // bytes per block
    uint32_t head;   // bytes of the first window per block
};

static inline mmvq_prefetch mmvq_prefetch_plan(const void * x, const void * gate, const size_t size, const dim3 & blocks) {
    static const int requested = getenv("GGML_CUDA_MMVQ_PREFETCH") ? atoi(getenv("GGML_CUDA_MMVQ_PREFETCH")) : -1;

    const int cc = ggml_cuda_info().devices[ggml_cuda_get_device()].cc;

    // in KiB; only measured on Hopper
    const int window = requested >= 0 ? requested : cc == GGML_CUDA_CC_HOPPER ? 1024 : 0;

    if (window == 0 || size == 0 || !GGML_CUDA_CC_IS_NVIDIA(cc) || cc < GGML_CUDA_CC_HOPPER ||
            blocks.y*blocks.z != 1 || size > INT32_MAX || (uintptr_t(x) | uintptr_t(gate)) % 16 != 0) {
        return {};
    }

    constexpr uint32_t n_first = 512; // blocks that surely start together

    const auto share = [](const uint32_t bytes, const uint32_t n) { return GGML_PAD((bytes + n - 1)/n, 16u); };

    mmvq_prefetch plan;
    plan.size   = size - size % 16;
    plan.window = std::min<size_t>(plan.size, size_t(window)*(gate ? 512 : 1024));
    plan.chunk  = share(plan.size,   blocks.x);
    plan.head   = share(plan.window, std::min(blocks.x, n_first));
    return plan;
}

// Only a hint to the cache, so it may come before ggml_cuda_pdl_sync even if x is still being written.
static __device__ __forceinline__ void mmvq_prefetch_issue(const mmvq_prefetch & plan, const void * x, const void * gate) {
#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && CUDART_VERSION >= 12000 && __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
    const char * matrix = (const char *) (threadIdx.y == 0 ? x : threadIdx.y == 1 ? gate : nullptr);
    if (plan.size == 0 || threadIdx.x != 0 || !matrix) {
        return;
    }

    const auto fetch = [&](const uint64_t begin, const uint32_t bytes, const uint32_t end) {
        if (begin < end) {
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(matrix + begin), "r"(min(bytes, end - uint32_t(begin))));
        }
    };

    fetch(uint64_t(blockIdx.x)*plan.head,                plan.head,  plan.window);
    fetch(uint64_t(blockIdx.x)*plan.chunk + plan.window, plan.chunk, plan.size);
#else
    GGML_UNUSED_VARS(plan, x, gate);
#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && CUDART_VERSION >= 12000 && __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
}
