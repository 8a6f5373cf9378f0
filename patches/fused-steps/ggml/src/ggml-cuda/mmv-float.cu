#include "mmv-float.h"

#include "common.cuh"
#include "mmv-half.cuh"

static constexpr int MMV_FLOAT_THREADS  = 128;
static constexpr int MMV_FLOAT_MAX_COLS = 8192;

// Each row reads the whole input, so with many tokens there must be few.
static constexpr int MMV_FLOAT_MAX_RESULTS = 8192;

// Few enough rows for a block each.
static bool mmv_float_is_small(const mmv_stream_args & args) {
    int rows = 0;
    for (int i = 0; i < args.n_jobs; ++i) {
        rows += args.jobs[i].nrows;
    }
    const int  ntokens = args.input.ntokens;
    const bool few     = ntokens <= MMV_STREAM_FEW_APART || (ntokens <= MMV_STREAM_MAX_APART && rows*ntokens <= MMV_FLOAT_MAX_RESULTS);

    return few && args.input.ncols % 4 == 0 && args.input.ncols <= MMV_FLOAT_MAX_COLS &&
        std::all_of(args.jobs, args.jobs + args.n_jobs, [](const mmv_stream_job & job) {
            return job.kind == MMV_STREAM_PLAIN && job.nrows <= MMV_STREAM_MAX_EXPERTS;
        });
}

bool ggml_cuda_mmv_float_supported(const mmv_stream_args & args) {
    return mmv_float_is_small(args) || mmv_half_supported(args);
}

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

// A block has one row, which it takes into registers before the input exists. A thread has 4*N columns of NT tokens.
template <int N, int NT>
__launch_bounds__(MMV_FLOAT_THREADS)
static __global__ void mul_mat_vec_float_rows(const GGML_CUDA_GRID_CONSTANT mmv_stream_args a) {
    __shared__ float2 sums[NT][MMV_FLOAT_THREADS/WARP_SIZE];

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
    if (job.type == GGML_TYPE_F32) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
            w[j] = load((const float *) job.w[0] + row*a.input.ncols, j, 0.0f);
        }
    } else {
#pragma unroll
        for (int j = 0; j < N; ++j) {
            const int   i    = j*MMV_FLOAT_THREADS + threadIdx.x;
            const uint2 bits = 4*i < a.input.ncols ? __ldcg((const uint2 *) job.w[0] + row*a.input.ncols/4 + i) : uint2{};

            w[j] = job.type == GGML_TYPE_F16 ? mmv_half_unpack<GGML_TYPE_F16>(bits.x, bits.y) : mmv_half_unpack<GGML_TYPE_BF16>(bits.x, bits.y);
        }
    }
#pragma unroll
    for (int j = 0; j < N; ++j) {
        const float4 gain = load(a.input.gain, j, 1.0f);
        w[j] = make_float4(w[j].x*gain.x, w[j].y*gain.y, w[j].z*gain.z, w[j].w*gain.w);
    }

    // thread t finishes token t of the block
    const auto token_at = [&](const int t) { return NT == 1 ? 0 : min(int(blockIdx.y*NT) + t, a.input.ntokens - 1); };

    const int token = token_at(threadIdx.x % NT);

    ggml_cuda_pdl_sync();

    const float add0 = job.add[0] ? __ldcg(job.add[0] + token*job.add_stride[0] + row) : 0.0f;
    const float add1 = job.add[1] ? __ldcg(job.add[1] + token*job.add_stride[1] + row) : 0.0f;
    const float gate = job.gate   ? __ldcg(job.gate + token)                           : INFINITY;

    float2 own[NT] = {}; // sums of the products, and of the squares
#pragma unroll
    for (int t = 0; t < NT; ++t) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
            const float4 x = load(a.input.x + token_at(t)*a.input.ncols, j, 0.0f);
            own[t].x += mmv_half_dot(x, w[j]);
            own[t].y += mmv_half_dot(x, x);
        }
    }
#pragma unroll
    for (int t = 0; t < NT; ++t) {
        sums[t][threadIdx.x / WARP_SIZE] = warp_reduce_sum(own[t]);
    }
    __syncthreads();

    if (threadIdx.x < NT && int(blockIdx.y*NT + threadIdx.x) < a.input.ntokens) {
        float2 sum = {};
#pragma unroll
        for (int i = 0; i < MMV_FLOAT_THREADS/WARP_SIZE; ++i) {
            sum = make_float2(sum.x + sums[threadIdx.x][i].x, sum.y + sums[threadIdx.x][i].y);
        }
        const float factor = a.input.gain ? a.input.scale*rsqrtf(sum.y/a.input.ncols + a.input.eps) : 1.0f;

        job.dst[token*job.nrows + row] = mmv_stream_result(job, false, 0, sum.x*factor/(1.0f + expf(-gate)), 0.0f, add0, add1);
    }
}

template <int NT>
static void mmv_float_launch(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, const bool overlap) {
    constexpr int N = MMV_FLOAT_MAX_COLS/MMV_FLOAT_THREADS/4;

    const auto launch =
        4*args.input.ncols <= MMV_FLOAT_MAX_COLS ? ggml_cuda_launch_early<mul_mat_vec_float_rows<N/4, NT>, mmv_stream_args> :
        2*args.input.ncols <= MMV_FLOAT_MAX_COLS ? ggml_cuda_launch_early<mul_mat_vec_float_rows<N/2, NT>, mmv_stream_args> :
                                                   ggml_cuda_launch_early<mul_mat_vec_float_rows<N,   NT>, mmv_stream_args>;

    launch(ctx, dim3(mmv_half_rows(args), (args.input.ntokens + NT - 1)/NT), MMV_FLOAT_THREADS, 0, overlap, args);
}

void ggml_cuda_mmv_float(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, const bool overlap) {
    const auto launch = !mmv_float_is_small(args) ? mmv_half_launch : args.input.ntokens == 1 ? mmv_float_launch<1> : mmv_float_launch<MMV_STREAM_MAX_TOKENS>;

    launch(ctx, args, overlap);
}

#else

void ggml_cuda_mmv_float(ggml_backend_cuda_context &, const mmv_stream_args &, bool) {
    GGML_ABORT("not supported");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
