#pragma once

// From codes to sums. A warp multiplies 16 rows by all the places of a group, and mma.sync and wgmma take the same
// registers for it. Lane 4 * g + q holds:
//
//   weights   rows g and g + 8, columns 4 * q + { 0, 2 } and 4 * q + { 1, 3 } of a step
//   sums      sums[4 * j + 2 * h + i] is row g + 8 * h of place 8 * j + 2 * q + i
//
// The tensor cores take those columns for 2 * q + { 0, 1 } and 2 * q + { 8, 9 }. A sum does not depend on the order of
// its columns, so the join writes the input in that order too.
//
// Weights and input are bfloat16, which has the range of a float, so no activation can overflow.

#include "batch-rings.cuh"

#ifdef AMPERE_MMA_AVAILABLE

// One multiply-add makes a code a weight, with a scale that is 2^133 times as large. To keep that in range, all
// weights are 2^40 times too small until the sums are stored.
constexpr float BATCH_SCALE_FACTOR  = 0x1p93f;
constexpr float BATCH_OFFSET_FACTOR = 0x1p-40f;
constexpr float BATCH_SUM_FACTOR    = 0x1p40f;

// The scale has the offset in its high half.
static __device__ __forceinline__ uint32_t batch_apply_scale(const uint32_t codes, const uint32_t scale) {
    uint32_t pair;
    asm("{ .reg .b16 s, o; .reg .b32 ss, oo; mov.b32 { s, o }, %2; mov.b32 ss, { s, s }; mov.b32 oo, { o, o };"
        "fma.rn.bf16x2 %0, %1, ss, oo; }"
        : "=r"(pair)
        : "r"(codes), "r"(scale));
    return pair;
}

// One row of a unit. Each of its four threads works out a quarter of the scales, and the others borrow them.
template <typename decoder, bool scaled = (decoder::runs > 0)>
struct batch_weights {
    static constexpr int own = decoder::runs / 4;

    typename decoder::row row;
    uint32_t              scales[own];

    // Beyond the end of a row lie other bytes, which get a scale of 0.
    __device__ batch_weights(const char * shared, const int start, const int table_at, const int columns_left) :
        row{ shared, start, int(threadIdx.x % 4), table_at, {} } {
#pragma unroll
        for (int i = 0; i < own; ++i) {
            const float2 s = decoder::scale(row, i);
            scales[i]      = batch_pack(s.x * BATCH_SCALE_FACTOR, s.y * BATCH_OFFSET_FACTOR);
            scales[i]      = !decoder::ragged || BATCH_SLAB_COLUMNS * row.quarter < columns_left ? scales[i] : 0;
        }
    }

    // Fills this row's half of the registers of an even step and the next.
    __device__ void decode(uint32_t (&to)[2][4], const int half, const int first_step) const {
        uint32_t scale = 0;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int step = first_step + i;
            if (i == 0 || decoder::runs == 16) {
                scale = __shfl_sync(0xFFFFFFFF, scales[step % 4 * own / 4], step / 4, 4);
            }
            const uint2 codes = decoder::codes(row, step);

            to[i][half]     = batch_apply_scale(codes.x, scale);
            to[i][half + 2] = batch_apply_scale(codes.y, scale);
        }
    }
};

// Here the bytes beyond the end of a row could be NaN, which no scale would clear.
template <typename decoder>
struct batch_weights<decoder, false> {
    typename decoder::row row;
    const int             columns_left;

    __device__ batch_weights(const char * shared, const int start, const int table_at, const int columns_left) :
        row{ shared, start, int(threadIdx.x % 4), table_at, {} }, columns_left(columns_left) {}

    __device__ void decode(uint32_t (&to)[2][4], const int half, const int first_step) const {
        const uint32_t scale = batch_pack(BATCH_OFFSET_FACTOR, 0.0f);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int   step  = first_step + i;
            const uint2 codes = step / 4 * BATCH_SLAB_COLUMNS < columns_left ? decoder::codes(row, step) : uint2{};

            to[i][half]     = batch_apply_scale(codes.x, scale);
            to[i][half + 2] = batch_apply_scale(codes.y, scale);
        }
    }
};

// An even step of a slab and the next.
template <int places>
static __device__ __forceinline__ void batch_multiply_by_warp(float (&sums)[places / 2],
                                                              const uint32_t (&weights)[2][4], const uint32_t slab,
                                                              const int step) {
    const int      lane  = threadIdx.x % WARP_SIZE;
    const uint32_t first = slab + batch_input_offset(lane % 8, 2 * step + lane / 8);
#pragma unroll
    for (int j = 0; j < places / 8; ++j) {
        uint32_t x[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 { %0, %1, %2, %3 }, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(first + batch_input_offset(8 * j, 0)));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            batch_mma(sums + 4 * j, weights[i], x[2 * i], x[2 * i + 1]);
        }
    }
}

// clang-format off
#define BATCH_WGMMA(n, names, operands, ...)                                                                           \
    if constexpr (places == n) {                                                                                       \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" names "}, " operands ", 1, 1, 1, 0;" \
                     : __VA_ARGS__ : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(input));  \
    }

// Starts one step of a slab.
template <int places>
static __device__ __forceinline__ void batch_start_by_warpgroup(float (&sums)[places / 2], const uint32_t (&weights)[4],
                                                                const uint32_t slab, const int step) {
    const uint64_t input = batch_describe_rows(slab) + 2 * step;

    BATCH_WGMMA(24,  BATCH_NAMES_12, "{%12,%13,%14,%15}, %16", BATCH_SUMS_8(0), BATCH_SUMS_4(8))
    BATCH_WGMMA(32,  BATCH_NAMES_16, "{%16,%17,%18,%19}, %20", BATCH_SUMS_16(0))
    BATCH_WGMMA(40,  BATCH_NAMES_20, "{%20,%21,%22,%23}, %24", BATCH_SUMS_16(0), BATCH_SUMS_4(16))
    BATCH_WGMMA(48,  BATCH_NAMES_24, "{%24,%25,%26,%27}, %28", BATCH_SUMS_16(0), BATCH_SUMS_8(16))
    BATCH_WGMMA(56,  BATCH_NAMES_28, "{%28,%29,%30,%31}, %32", BATCH_SUMS_16(0), BATCH_SUMS_8(16), BATCH_SUMS_4(24))
    BATCH_WGMMA(64,  BATCH_NAMES_32, "{%32,%33,%34,%35}, %36", BATCH_SUMS_32(0))
    BATCH_WGMMA(96,  BATCH_NAMES_48, "{%48,%49,%50,%51}, %52", BATCH_SUMS_32(0), BATCH_SUMS_16(32))
    BATCH_WGMMA(128, BATCH_NAMES_64, "{%64,%65,%66,%67}, %68", BATCH_SUMS_64(0))
}

// clang-format on

// Starts an even step of a slab and the next, and waits for the two before them.
template <int places>
static __device__ __forceinline__ void batch_multiply_by_warpgroup(float (&sums)[places / 2], uint32_t (&weights)[2][4],
                                                                   const uint32_t slab, const int step) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        asm volatile("" : "+r"(weights[i / 4][i % 4]));  // decoded before the fence
    }
    asm volatile("wgmma.fence.sync.aligned;");
    batch_start_by_warpgroup<places>(sums, weights[0], slab, step);
    batch_start_by_warpgroup<places>(sums, weights[1], slab, step + 1);
    asm volatile("wgmma.commit_group.sync.aligned;");
    asm volatile("wgmma.wait_group.sync.aligned 1;");
}

// Adds one chunk of a unit to the sums. Afterwards nothing reads the chunk any more.
template <typename shape, typename decoder>
static __device__ __forceinline__ void
batch_multiply_chunk(float (&sums)[shape::places / 2], const batch_weights<decoder> & upper,
                     const batch_weights<decoder> & lower, const int chunk, const uint32_t input) {
    constexpr int steps = 4 * shape::chunk_slabs;
#pragma unroll
    for (int step = 0; step < steps; step += 2) {
        const uint32_t slab = input + step / 4 * shape::slab_bytes;

        uint32_t weights[2][4];
        upper.decode(weights, 0, chunk * steps + step);
        lower.decode(weights, 1, chunk * steps + step);

        if constexpr (shape::wgmma) {
            batch_multiply_by_warpgroup<shape::places>(sums, weights, slab, step % 4);
        } else {
            batch_multiply_by_warp<shape::places>(sums, weights, slab, step % 4);
        }
    }
    if constexpr (shape::wgmma) {
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        batch_hold(sums);  // not read before the wait
    }
}

#endif  // AMPERE_MMA_AVAILABLE
