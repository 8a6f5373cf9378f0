#include "mmv-float.h"

#include "common.cuh"

static constexpr int MMV_FLOAT_THREADS  = 128;
static constexpr int MMV_FLOAT_MAX_COLS = 8192;

bool ggml_cuda_mmv_float_supported(const mmv_stream_args & args) {
    return args.input.ntokens == 1 && args.input.ncols % 4 == 0 && args.input.ncols <= MMV_FLOAT_MAX_COLS &&
        std::all_of(args.jobs, args.jobs + args.n_jobs, [](const mmv_stream_job & job) {
            return job.kind == MMV_STREAM_PLAIN && job.nrows <= MMV_STREAM_MAX_EXPERTS;
        });
}

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"

// A block has one row, which it takes into registers before the input exists. A thread has 4*N columns.
template <int N>
__launch_bounds__(MMV_FLOAT_THREADS)
static __global__ void mul_mat_vec_float_rows(const GGML_CUDA_GRID_CONSTANT mmv_stream_args a) {
    __shared__ float2 sums[MMV_FLOAT_THREADS/WARP_SIZE];

    ggml_cuda_pdl_lc();

    int row   = blockIdx.x;
    int index = 0;
    for (; row >= a.jobs[index].nrows; ++index) {
        row -= a.jobs[index].nrows;
    }
    const mmv_stream_job & job = a.jobs[index];

    const auto load = [&](const float * from, const int j, const float absent) {
        const int i = j*MMV_FLOAT_THREADS + threadIdx.x;
        return from && 4*i < a.input.ncols ? __ldcg((const float4 *) from + i) : make_float4(absent, absent, absent, absent);
    };

    float4 w[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
        const float4 v    = load((const float *) job.w[0] + row*a.input.ncols, j, 0.0f);
        const float4 gain = load(a.input.gain, j, 1.0f);
        w[j] = make_float4(v.x*gain.x, v.y*gain.y, v.z*gain.z, v.w*gain.w);
    }

    ggml_cuda_pdl_sync();

    const float add0 = job.add[0] ? __ldcg(job.add[0] + row) : 0.0f;
    const float add1 = job.add[1] ? __ldcg(job.add[1] + row) : 0.0f;
    const float gate = job.gate   ? __ldcg(job.gate)         : INFINITY;

    float2 sum = {}; // of the products, and of the squares
#pragma unroll
    for (int j = 0; j < N; ++j) {
        const float4 x = load(a.input.x, j, 0.0f);
        sum.x += x.x*w[j].x + x.y*w[j].y + x.z*w[j].z + x.w*w[j].w;
        sum.y += x.x*x.x    + x.y*x.y    + x.z*x.z    + x.w*x.w;
    }
    sum = warp_reduce_sum(sum);
    if (threadIdx.x % WARP_SIZE == 0) {
        sums[threadIdx.x / WARP_SIZE] = sum;
    }
    __syncthreads();

    if (threadIdx.x == 0) {
#pragma unroll
        for (int i = 1; i < MMV_FLOAT_THREADS/WARP_SIZE; ++i) {
            sum = make_float2(sum.x + sums[i].x, sum.y + sums[i].y);
        }
        const float factor = a.input.gain ? a.input.scale*rsqrtf(sum.y/a.input.ncols + a.input.eps) : 1.0f;

        job.dst[row] = sum.x*factor/(1.0f + expf(-gate)) + add0 + add1;
    }
}

void ggml_cuda_mmv_float(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, const bool overlap) {
    int nrows = 0;
    for (int i = 0; i < args.n_jobs; ++i) {
        nrows += args.jobs[i].nrows;
    }

    constexpr int N = MMV_FLOAT_MAX_COLS/MMV_FLOAT_THREADS/4;

    const auto launch =
        4*args.input.ncols <= MMV_FLOAT_MAX_COLS ? ggml_cuda_launch_early<mul_mat_vec_float_rows<N/4>, mmv_stream_args> :
        2*args.input.ncols <= MMV_FLOAT_MAX_COLS ? ggml_cuda_launch_early<mul_mat_vec_float_rows<N/2>, mmv_stream_args> :
                                                   ggml_cuda_launch_early<mul_mat_vec_float_rows<N>,   mmv_stream_args>;

    launch(ctx, nrows, MMV_FLOAT_THREADS, 0, overlap, args);
}

#else

void ggml_cuda_mmv_float(ggml_backend_cuda_context &, const mmv_stream_args &, bool) {
    GGML_ABORT("not supported");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
