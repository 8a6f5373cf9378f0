// The product of a small matrix of floats, such as a router. A CUDA block has a few rows and vectors, and its threads
// share the columns.

#include "batch-args.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "batch-reader.cuh"

constexpr int BATCH_FLOATS_THREADS = 256;
constexpr int BATCH_FLOATS_ROWS    = 4;
constexpr int BATCH_FLOATS_VECTORS = WARP_SIZE / BATCH_FLOATS_ROWS;

static __global__ void __launch_bounds__(BATCH_FLOATS_THREADS)
    batch_float_product(const GGML_CUDA_GRID_CONSTANT batch_floats_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    __shared__ float of_warp[BATCH_FLOATS_THREADS];

    const int lane         = threadIdx.x % WARP_SIZE;
    const int first_row    = blockIdx.x * BATCH_FLOATS_ROWS;
    const int first_vector = blockIdx.y * BATCH_FLOATS_VECTORS;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    float sums[WARP_SIZE] = {};
#pragma unroll 2
    for (int column = 4 * threadIdx.x; column < args.columns; column += 4 * BATCH_FLOATS_THREADS) {
        float4 w[BATCH_FLOATS_ROWS];
#pragma unroll
        for (int r = 0; r < BATCH_FLOATS_ROWS; ++r) {
            w[r] = *(const float4 *) (args.weights + size_t(min(first_row + r, args.rows - 1)) * args.columns + column);
        }
#pragma unroll
        for (int v = 0; v < BATCH_FLOATS_VECTORS; ++v) {
            const float4 x =
                *(const float4 *) (args.x + size_t(min(first_vector + v, args.vectors - 1)) * args.columns + column);
#pragma unroll
            for (int r = 0; r < BATCH_FLOATS_ROWS; ++r) {
                sums[v * BATCH_FLOATS_ROWS + r] += batch_dot(w[r], x);
            }
        }
    }

    // at each step a lane keeps half of its sums, until it has the one of its own number
#pragma unroll
    for (int step = 1; step <= 5; ++step) {
        const int kept = WARP_SIZE >> step;
#pragma unroll
        for (int i = 0; i < WARP_SIZE / 2; ++i) {
            if (i < kept) {
                const float given = lane & kept ? sums[i] : sums[i + kept];
                sums[i]           = (lane & kept ? sums[i + kept] : sums[i]) + __shfl_xor_sync(0xFFFFFFFF, given, kept);
            }
        }
    }
    of_warp[threadIdx.x] = sums[0];
    __syncthreads();

    const int row    = first_row + lane % BATCH_FLOATS_ROWS;
    const int vector = first_vector + lane / BATCH_FLOATS_ROWS;
    if (threadIdx.x < WARP_SIZE && row < args.rows && vector < args.vectors) {
        float sum = args.bias ? args.bias[row] : 0.0f;
#pragma unroll
        for (int i = 0; i < BATCH_FLOATS_THREADS; i += WARP_SIZE) {
            sum += of_warp[i + lane];
        }
        args.dst[vector * args.rows + row] = sum;
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

void batch_launch_floats(ggml_backend_cuda_context & ctx, const batch_floats_args & args) {
    const dim3 blocks((args.rows + BATCH_FLOATS_ROWS - 1) / BATCH_FLOATS_ROWS,
                      (args.vectors + BATCH_FLOATS_VECTORS - 1) / BATCH_FLOATS_VECTORS);
    ggml_cuda_launch_early<batch_float_product>(ctx, blocks, BATCH_FLOATS_THREADS, 0, true, args);
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
