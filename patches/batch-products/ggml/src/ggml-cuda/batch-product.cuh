#pragma once

// The product kernel. A tile, with the part that one warp has of one unit:
//
//            256 columns                         places
//          +-----+-----+-----+--       --+     +--------+
//   warp 0 |     |#####|     |           |     |########|  16 rows
//   warp 1 |     |     |     |    ...    |  =  |        |
//     ...  |     |     |     |           |     |        |
//          +-----+-----+-----+--       --+     +--------+
//           unit 0   1     2                     sums, in registers

#include "batch-results.cuh"

#ifdef AMPERE_MMA_AVAILABLE

static __device__ __forceinline__ batch_cursor batch_my_units(const batch_product_args & args) {
    const int units = __shfl_sync(0xFFFFFFFF, args.tiling.units(args.routes), 0);
    const int share = args.tiling.share(units);
    const int first = blockIdx.x * share;
    const int tile  = unsigned(first) / args.tiling.tile_units;

    return { tile, first - tile * args.tiling.tile_units, min(share, units - first) };
}

template <typename shape, typename decoder>
static __device__ __forceinline__ void batch_work(const batch_product_args & args) {
    using layout = typename shape::template rings<decoder>;

    extern __shared__ __align__(1024) char batch_shared[];

    const uint32_t shared = __cvta_generic_to_shared(batch_shared);
    const int      warp   = __shfl_sync(0xFFFFFFFF, threadIdx.x / WARP_SIZE, 0);
    const int      upper  = threadIdx.x % WARP_SIZE / 4;  // of this thread's two rows, among the warp's
    const int      row    = batch_tile::warp_row(args, warp) + upper;

    ggml_cuda_pdl_lc();
    if constexpr (decoder::table_bytes > 0) {
#pragma unroll
        for (int i = threadIdx.x; i < decoder::table_bytes / 4; i += shape::threads) {
            ((uint32_t *) (batch_shared + layout::table_at))[i] = ((const uint32_t *) decoder::table())[i];
        }
    }
    batch_input_ring<shape, decoder>::make_barriers(shared);
    if (!args.early) {
        ggml_cuda_pdl_sync();
    }

    batch_cursor at = batch_my_units(args);
    if (at.left <= 0) {
        ggml_cuda_pdl_sync();
        return;
    }

    batch_weight_ring<shape, decoder> weights{ args, shared, warp, at };
    batch_input_ring<shape, decoder>  input{ args, shared, warp, at };

    weights.start();
    ggml_cuda_pdl_sync();
    input.start();

    while (at.left > 0) {
        const int  tile   = at.tile;
        const bool spills = at.unit > 0;

        // A row keeps its offset within 16 bytes. Rows are a multiple of 2 bytes, so the lower has that of the upper.
        const int odd = decoder::align < 16 ? uintptr_t(batch_tile(args, tile).weights(args, row)) : 0;

        float sums[shape::places / 2] = {};
        do {
            const int start = weights.wait() + upper * layout::pitch + ((odd + at.unit * decoder::bytes) & 15);
            const int left  = args.columns - at.unit * BATCH_COLUMNS;

            const batch_weights<decoder> upper_row(batch_shared, start, layout::table_at, left);
            const batch_weights<decoder> lower_row(batch_shared, start + 8 * layout::pitch, layout::table_at, left);
#pragma unroll
            for (int chunk = 0; chunk < shape::unit_chunks; ++chunk) {
                batch_multiply_chunk<shape>(sums, upper_row, lower_row, chunk, input.wait());
                input.refill(sums);
            }
            weights.refill();
            at.advance(args.tiling.tile_units);
        } while (at.left > 0 && at.unit > 0);

        if (args.spilled && spills) {
            batch_hand_over<shape>(args, warp, sums);
            continue;
        }
        if (args.spilled) {
            batch_complete<shape>(args, tile, warp, at.unit, sums);
        }
        if (args.next_input) {
            batch_store_glu<shape>(args, batch_tile(args, tile), row, sums);
        } else {
            batch_store<shape>(args, batch_tile(args, tile), row, spills, sums);
        }
    }
}

#endif  // AMPERE_MMA_AVAILABLE

template <ggml_type type, typename shape>
static __global__ void __maxnreg__(shape::registers)
    batch_product(const GGML_CUDA_GRID_CONSTANT batch_product_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    if constexpr (BATCH_HOPPER_CODE || !shape::bulk) {
        batch_work<shape, batch_decoder<type>>(args);
        return;
    }
#endif  // AMPERE_MMA_AVAILABLE
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
}

template <ggml_type type, typename shape>
static void batch_launch_product(ggml_backend_cuda_context & ctx, const batch_product_args & args) {
    ggml_cuda_launch_early<batch_product<type, shape>>(ctx, args.tiling.workers, shape::threads,
                                                       shape::template rings<batch_decoder<type>>::bytes, true, args);
}

template <ggml_type type, int places, bool hopper>
static constexpr batch_kernel batch_describe() {
    using shape = batch_shape<places, hopper, batch_decoder<type>::bytes>;

    return { shape::places, shape::tile_rows, batch_decoder<type>::align, batch_launch_product<type, shape> };
}

// Those with a decoder.
// clang-format off
#define BATCH_TYPES(X) \
    X(GGML_TYPE_Q4_0) X(GGML_TYPE_Q5_0) X(GGML_TYPE_Q8_0) X(GGML_TYPE_Q2_K) X(GGML_TYPE_Q3_K) X(GGML_TYPE_Q4_K) \
    X(GGML_TYPE_Q5_K) X(GGML_TYPE_Q6_K) X(GGML_TYPE_IQ4_NL) X(GGML_TYPE_IQ4_XS) X(GGML_TYPE_MXFP4) X(GGML_TYPE_NVFP4) \
    X(GGML_TYPE_IQ1_S) X(GGML_TYPE_IQ1_M) X(GGML_TYPE_IQ2_XXS) X(GGML_TYPE_IQ2_XS) X(GGML_TYPE_IQ2_S) \
    X(GGML_TYPE_IQ3_XXS) X(GGML_TYPE_IQ3_S) X(GGML_TYPE_F16) X(GGML_TYPE_BF16)

// clang-format on

template <bool hopper, int... places>
static const std::vector<batch_kernel> & batch_kernels(const ggml_type type) {
    static const std::vector<batch_kernel> none;

#define BATCH_CASE(T)                                                                                                  \
    if (type == T) {                                                                                                   \
        static const std::vector<batch_kernel> kernels = { batch_describe<T, places, hopper>()... };                   \
        return kernels;                                                                                                \
    }
    BATCH_TYPES(BATCH_CASE)
#undef BATCH_CASE

    return none;
}
