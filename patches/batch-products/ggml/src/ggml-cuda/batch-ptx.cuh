#pragma once

// The instructions that the kernels for many tokens have in common.

#include "batch-args.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define BATCH_HOPPER_CODE true
#else
#define BATCH_HOPPER_CODE false
#endif

// A thread's sums as the operands of an instruction, and their names.
// clang-format off
#define BATCH_SUMS_4(i)  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BATCH_SUMS_8(i)  BATCH_SUMS_4(i), BATCH_SUMS_4(i + 4)
#define BATCH_SUMS_16(i) BATCH_SUMS_8(i), BATCH_SUMS_8(i + 8)
#define BATCH_SUMS_32(i) BATCH_SUMS_16(i), BATCH_SUMS_16(i + 16)
#define BATCH_SUMS_64(i) BATCH_SUMS_32(i), BATCH_SUMS_32(i + 32)
#define BATCH_NAMES_12   "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11"
#define BATCH_NAMES_16   BATCH_NAMES_12 ",%12,%13,%14,%15"
#define BATCH_NAMES_20   BATCH_NAMES_16 ",%16,%17,%18,%19"
#define BATCH_NAMES_24   BATCH_NAMES_20 ",%20,%21,%22,%23"
#define BATCH_NAMES_28   BATCH_NAMES_24 ",%24,%25,%26,%27"
#define BATCH_NAMES_32   BATCH_NAMES_28 ",%28,%29,%30,%31"
#define BATCH_NAMES_48   BATCH_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define BATCH_NAMES_64   BATCH_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
// clang-format on

#ifdef AMPERE_MMA_AVAILABLE

static __device__ __forceinline__ uint32_t batch_pack(const float low, const float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

static __device__ __forceinline__ void batch_copy_16(const uint32_t to, const char * from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

static __device__ __forceinline__ void batch_barrier_init(const uint32_t barrier, const int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

static __device__ __forceinline__ void batch_barrier_wait(const uint32_t barrier, const int parity) {
#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
#define BATCH_BARRIER_TEST "mbarrier.try_wait"
#else
#define BATCH_BARRIER_TEST "mbarrier.test_wait"
#endif
    asm volatile("{ .reg .pred done; again: " BATCH_BARRIER_TEST
                 ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// Once for a warp.
static __device__ __forceinline__ void batch_barrier_arrive(const uint32_t barrier) {
    __syncwarp();
    if (threadIdx.x % WARP_SIZE == 0) {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
    }
}

// Adds the product of 16 by 16 and 16 by 8 bfloat16 to four sums.
static __device__ __forceinline__ void batch_mma(float * sums, const uint32_t (&a)[4], const uint32_t b0,
                                                 const uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 { %0, %1, %2, %3 }, { %4, %5, %6, %7 }, "
                 "{ %8, %9 }, { %0, %1, %2, %3 };"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Tells wgmma of rows of 128 bytes in the order of batch_input_offset. A transposed matrix goes on in the next panel.
static __device__ __forceinline__ uint64_t batch_describe_rows(const uint32_t address, const int panel_bytes = 16) {
    return uint64_t(0x40000040) << 32 | (address / 16 + (panel_bytes / 16 << 16));
}

// Keeps the compiler from moving any use of these registers across this point.
template <typename T, int n>
static __device__ __forceinline__ void batch_hold(T (&registers)[n]) {
#pragma unroll
    for (int i = 0; i < n; ++i) {
        registers[i] = ggml_cuda_pin(registers[i]);
    }
}

#endif  // AMPERE_MMA_AVAILABLE
