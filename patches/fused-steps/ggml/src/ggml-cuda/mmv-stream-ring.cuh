#pragma once

#include "common.cuh"

// Asynchronous copies from global to shared memory that report to a barrier there.

#ifdef AMPERE_MMA_AVAILABLE

// Consumer Blackwell never takes the bulk copy, and would only pay for code that addresses a cluster.
#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && __CUDA_ARCH__ < GGML_CUDA_CC_BLACKWELL && CUDART_VERSION >= 12000
#define MMV_STREAM_BULK_AVAILABLE
#endif

static __device__ __forceinline__ void mmv_stream_barrier_init(const uint32_t barrier, const int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && CUDART_VERSION >= 12000
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif // __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && CUDART_VERSION >= 12000
}

// Arrives once for a warp, after what all its threads have read.
static __device__ __forceinline__ void mmv_stream_barrier_arrive(const uint32_t barrier) {
    __syncwarp();
    asm volatile("{ .reg .pred p; .reg .b64 state; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 state, [%0]; }"
        :: "r"(barrier), "r"(threadIdx.x % WARP_SIZE) : "memory");
}

static __device__ __forceinline__ void mmv_stream_barrier_wait(const uint32_t barrier, const int parity) {
    uint32_t done;
    do {
#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && CUDART_VERSION >= 12000
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
            : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
#else
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
            : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
#endif // __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && CUDART_VERSION >= 12000
    } while (!done);
}

// Orders the reads of shared memory that this thread has waited for before its next bulk copy.
static __device__ __forceinline__ void mmv_stream_fence_bulk() {
#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && CUDART_VERSION >= 12000
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif // __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && CUDART_VERSION >= 12000
}

// One thread copies all the bytes and arrives. Weights are read once a step, so they should be the first to leave L2.
static __device__ __forceinline__ void mmv_stream_copy_bulk(const uint32_t to, const char * from, const int bytes, const uint32_t barrier) {
#ifdef MMV_STREAM_BULK_AVAILABLE
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        :: "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
#else
    GGML_UNUSED_VARS(to, from, bytes, barrier);
    NO_DEVICE_CODE;
#endif // MMV_STREAM_BULK_AVAILABLE
}

// Each of n threads copies its share of the bytes and arrives.
static __device__ __forceinline__ void mmv_stream_copy_share(
        const uint32_t to, const char * from, const int bytes, const uint32_t barrier, const int rank, const int n) {
#pragma unroll 1
    for (int i = 16*rank; i < bytes; i += 16*n) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" :: "r"(to + i), "l"(from + i) : "memory");
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barrier) : "memory");
}

#endif // AMPERE_MMA_AVAILABLE
