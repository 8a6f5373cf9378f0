#include "norm-chain.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"

static constexpr int NORM_CHAIN_THREADS = 512;

// A block has one row, and a thread N columns of it.
template <int N>
__launch_bounds__(NORM_CHAIN_THREADS)
static __global__ void norm_chain(const GGML_CUDA_GRID_CONSTANT norm_chain_args a) {
    __shared__ float2 sums[NORM_CHAIN_LINKS][NORM_CHAIN_THREADS/WARP_SIZE];

    ggml_cuda_pdl_lc();

    const auto load = [&](float (&to)[N], const float * from, const int row, const float absent) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
            const int col = j*NORM_CHAIN_THREADS + threadIdx.x;
            to[j] = from && col < a.ncols ? __ldcg(from + row*a.ncols + col) : absent;
        }
    };

    float x[N], gain[NORM_CHAIN_LINKS][N], addend[NORM_CHAIN_LINKS][N], addend_gain[NORM_CHAIN_LINKS][N];
#pragma unroll
    for (int i = 0; i < NORM_CHAIN_LINKS; ++i) {
        load(gain[i],        a.links[i].gain,        0, 1.0f);
        load(addend_gain[i], a.links[i].addend_gain, 0, 1.0f);
    }
    const float factor = a.factor ? __ldcg(a.factor) : 1.0f;

    ggml_cuda_pdl_sync();

    load(x, a.x, blockIdx.x, 0.0f);
#pragma unroll
    for (int i = 0; i < NORM_CHAIN_LINKS; ++i) {
        load(addend[i], a.links[i].addend, blockIdx.x, 0.0f);
    }

#pragma unroll
    for (int i = 0; i < NORM_CHAIN_LINKS; ++i) {
        const norm_chain_link & link = a.links[i];
        if (!link.gain) {
            continue;
        }

        float2 sum = {};
#pragma unroll
        for (int j = 0; j < N; ++j) {
            sum = make_float2(sum.x + x[j]*x[j], sum.y + addend[i][j]*addend[i][j]);
        }
        sum = warp_reduce_sum(sum);
        if (threadIdx.x % WARP_SIZE == 0) {
            sums[i][threadIdx.x / WARP_SIZE] = sum;
        }
        __syncthreads();
        sum = warp_reduce_sum<NORM_CHAIN_THREADS/WARP_SIZE>(sums[i][threadIdx.x % (NORM_CHAIN_THREADS/WARP_SIZE)]);

        const float x_factor      = rsqrtf(sum.x/a.ncols + link.eps);
        const float addend_factor = link.addend_gain ? rsqrtf(sum.y/a.ncols + link.addend_eps) : 1.0f;
#pragma unroll
        for (int j = 0; j < N; ++j) {
            x[j] = x[j]*x_factor*gain[i][j] + addend[i][j]*addend_factor*addend_gain[i][j];
        }
    }

#pragma unroll
    for (int j = 0; j < N; ++j) {
        const int col = j*NORM_CHAIN_THREADS + threadIdx.x;
        if (col < a.ncols) {
            a.dst[blockIdx.x*a.ncols + col] = x[j]*factor;
        }
    }
}

void ggml_cuda_norm_chain(ggml_backend_cuda_context & ctx, const norm_chain_args & args, const bool overlap) {
    constexpr int N = NORM_CHAIN_MAX_COLS/NORM_CHAIN_THREADS;

    const auto launch = args.ncols <= 6*NORM_CHAIN_THREADS ?
        ggml_cuda_launch_early<norm_chain<6>, norm_chain_args> : ggml_cuda_launch_early<norm_chain<N>, norm_chain_args>;

    launch(ctx, args.nrows, NORM_CHAIN_THREADS, 0, overlap, args);
}

#else

void ggml_cuda_norm_chain(ggml_backend_cuda_context &, const norm_chain_args &, bool) {
    GGML_ABORT("not supported");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
