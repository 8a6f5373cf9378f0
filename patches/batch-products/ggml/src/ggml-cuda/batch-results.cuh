#pragma once

// What a worker does with its sums at the end of its part of a tile. A row is a thread's upper one in the tile.

#include "batch-mma.cuh"

#ifdef AMPERE_MMA_AVAILABLE

// Between workers, sums go in the order of the registers.
template <typename shape>
static __device__ __forceinline__ float4 * batch_handed(const batch_product_args & args, const int worker) {
    return (float4 *) args.spill + worker * (shape::places / 8 * shape::threads) + threadIdx.x;
}

// This is the first thing that a worker ends, and it waits for none before. So whoever waits for it need not wait long.
// That takes workers that start in their order, and room on the card for all those of one tile.
template <typename shape>
static __device__ __forceinline__ void batch_hand_over(const batch_product_args & args, const int warp,
                                                       const float (&sums)[shape::places / 2]) {
    float4 * const to = batch_handed<shape>(args, blockIdx.x);
#pragma unroll
    for (int j = 0; j < shape::places / 8; ++j) {
        __stcg(to + j * shape::threads, make_float4(sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]));
    }
    __threadfence();
    __syncwarp();
    if (threadIdx.x % WARP_SIZE == 0) {
        asm volatile("st.release.gpu.b32 [%0], 1;" ::"l"(args.spilled + blockIdx.x * BATCH_MAX_WARPS + warp)
                     : "memory");
    }
}

// Adds what the next workers have of the tile, from this unit on unless it is 0, and applies the norm.
template <typename shape>
static __device__ __forceinline__ void batch_complete(const batch_product_args & args, const unsigned tile,
                                                      const int warp, int unit, float (&sums)[shape::places / 2]) {
#pragma unroll 1
    for (int worker = blockIdx.x + 1; unit > 0 && unit < args.tiling.tile_units; ++worker) {
        int * const flag = args.spilled + worker * BATCH_MAX_WARPS + warp;

        unit += args.tiling.share(args.tiling.units(args.routes));
        asm volatile("{ .reg .pred unset; .reg .b32 flag; again: ld.acquire.gpu.b32 flag, [%0];"
                     "setp.eq.b32 unset, flag, 0; @unset bra again; }" ::"l"(flag)
                     : "memory");
        __syncwarp();

        const float4 * const from = batch_handed<shape>(args, worker);
#pragma unroll
        for (int j = 0; j < shape::places / 8; ++j) {
            const float4 part = __ldcg(from + j * shape::threads);
            sums[4 * j] += part.x;
            sums[4 * j + 1] += part.y;
            sums[4 * j + 2] += part.z;
            sums[4 * j + 3] += part.w;
        }
        if (threadIdx.x % WARP_SIZE == 0) {
            *flag = 0;
        }
    }
    if (!args.norm.squares) {
        return;
    }

    // each lane works out the factor of one place in 32
    const int lane  = threadIdx.x % WARP_SIZE;
    const int first = tile / args.tiling.row_tiles * shape::places;

    float factors[(shape::places + WARP_SIZE - 1) / WARP_SIZE] = {};
#pragma unroll 2
    for (int piece = 0; piece < args.norm.pieces; ++piece) {
#pragma unroll
        for (int i = 0; i < shape::places; i += WARP_SIZE) {
            factors[i / WARP_SIZE] +=
                args.norm.squares[piece * args.norm.places + first + min(i + lane, shape::places - 1)];
        }
    }
#pragma unroll
    for (int i = 0; i < shape::places; i += WARP_SIZE) {
        factors[i / WARP_SIZE] = rsqrtf(factors[i / WARP_SIZE] * args.norm.per_column + args.norm.eps);
    }
#pragma unroll
    for (int j = 0; j < shape::places / 8; ++j) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float factor = __shfl_sync(0xFFFFFFFF, factors[j / 4], j % 4 * 8 + lane % 4 * 2 + i);
            sums[4 * j + i] *= factor;
            sums[4 * j + 2 + i] *= factor;
        }
    }
}

template <typename shape>
static __device__ __forceinline__ void batch_store(const batch_product_args & args, const batch_tile & tile,
                                                   const int row, const bool spills,
                                                   const float (&sums)[shape::places / 2]) {
    const batch_matrix & matrix = args.matrices[tile.matrix];

    float * const to =
        spills ? args.spill + blockIdx.x * (shape::places * shape::tile_rows) + row : matrix.sums + tile.row + row;
    const int stride = spills ? shape::tile_rows : matrix.rows;  // from one vector to the next
    const int rows   = matrix.rows - tile.row - row;
#pragma unroll
    for (int j = 0; j < shape::places / 8; ++j) {
        const int  in_group = 8 * j + threadIdx.x % 4 * 2;
        const int  place    = tile.group * shape::places + in_group;
        const int2 vectors =
            args.routes.groups ? *(const int2 *) (args.routes.vector_of_place + place) : make_int2(place, place + 1);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const unsigned vector = i ? vectors.y : vectors.x;
            float * const  mine   = to + size_t(spills ? in_group + i : vector) * unsigned(stride);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                if (vector < unsigned(args.vectors) && 8 * half < rows) {
                    mine[8 * half] = sums[4 * j + 2 * half + i] * BATCH_SUM_FACTOR;
                }
            }
        }
    }
}

// The places that only pad a group get what comes of them, since no result depends on it.
template <typename shape>
static __device__ __forceinline__ void batch_store_glu(const batch_product_args & args, const batch_tile & tile,
                                                       const int row, const float (&sums)[shape::places / 2]) {
    const int  width  = args.matrices[0].rows;
    const int  column = tile.row + row;
    const bool exists = column < width;
    const int  expert = args.routes.groups ? args.routes.expert_of_group[tile.group] : 0;

    float bias[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const batch_addend & b = args.biases[half];
        bias[half]             = b.values && exists ? b.values[expert * b.stride + column] : 0.0f;
    }

    // of this thread's first two places, in the order of batch-mma.cuh
    const auto address = [&](const int c, const int i) {
        return (uint16_t *) (args.next_input + batch_slab_offset(tile.group, shape::places, width, c) +
                             batch_input_offset(threadIdx.x % 4 * 2 + i, c % BATCH_SLAB_COLUMNS / 16 * 2 + c % 2)) +
               c % 16 / 2;
    };
    constexpr int next_places = 8 * BATCH_SLAB_COLUMNS;

    uint16_t * const to[2] = { address(column, 0), address(column, 1) };
#pragma unroll
    for (int j = 0; j < shape::places / 8; ++j) {
        const auto glu = [&](const int i) {
            return args.activation(sums[4 * j + i] * BATCH_SUM_FACTOR + bias[0],
                                   sums[4 * j + 2 + i] * BATCH_SUM_FACTOR + bias[1]);
        };
        const uint32_t pair = batch_pack(glu(0), glu(1)) & (exists ? ~0u : 0u);

        to[0][j * next_places] = pair;
        to[1][j * next_places] = pair >> 16;
    }

    // the last tile also clears the columns that pad the input
    constexpr int tile_columns = shape::tile_rows / 2;
#pragma unroll 1
    for (int c = column + tile_columns; tile.row + tile_columns >= width && c < GGML_PAD(width, BATCH_COLUMNS);
         c += tile_columns) {
#pragma unroll 1
        for (int j = 0; j < shape::places / 8; ++j) {
            address(c, 0)[j * next_places] = 0;
            address(c, 1)[j * next_places] = 0;
        }
    }
}

#endif  // AMPERE_MMA_AVAILABLE
