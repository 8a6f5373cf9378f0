#include "mmv-float.h"

#include "common.cuh"

static constexpr int MMV_FLOAT_THREADS  = 128;
static constexpr int MMV_FLOAT_MAX_COLS = 8192;
static constexpr int MMV_FLOAT_LOADS    = MMV_FLOAT_MAX_COLS/MMV_FLOAT_THREADS/4; // of 4 weights, that a thread can hold

// Each block reads the whole input, so with many tokens there must be few.
static constexpr int MMV_FLOAT_MAX_RESULTS = 8192;

static int mmv_float_rows(const mmv_stream_args & args) {
    int rows = 0;
    for (int i = 0; i < args.n_jobs; ++i) {
        rows += args.jobs[i].nrows;
    }
    return rows;
}

// Few enough rows for a block to have at most a few.
bool ggml_cuda_mmv_float_supported(const mmv_stream_args & args) {
    const int  ntokens = args.input.ntokens;
    const bool few     = ntokens <= MMV_STREAM_FEW_APART || (ntokens <= MMV_STREAM_MAX_APART && mmv_float_rows(args)*ntokens <= MMV_FLOAT_MAX_RESULTS);

    return few && args.input.ncols % 4 == 0 && args.input.ncols <= MMV_FLOAT_MAX_COLS &&
        std::all_of(args.jobs, args.jobs + args.n_jobs, [](const mmv_stream_job & job) {
            return !ggml_is_quantized(job.type) && job.kind == MMV_STREAM_PLAIN && job.nrows <= MMV_STREAM_MAX_EXPERTS;
        });
}

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "mmv-half.cuh"
#include "mmv-stream-result.cuh"

// A block has R rows of one job, which it takes into registers before the input exists. A thread has 4*N columns of NT tokens.
template <int N, int NT, int R>
__launch_bounds__(MMV_FLOAT_THREADS)
static __global__ void mul_mat_vec_float_rows(const GGML_CUDA_GRID_CONSTANT mmv_stream_args a) {
    __shared__ float sums[R + 1][NT][MMV_FLOAT_THREADS/WARP_SIZE]; // of each row's products, and of the squares

    ggml_cuda_pdl_lc();

    int row0  = blockIdx.x*R;
    int index = 0;
    for (; row0 >= a.jobs[index].nrows; ++index) {
        row0 -= GGML_PAD(a.jobs[index].nrows, R);
    }
    const mmv_stream_job & job = a.jobs[index];

    const auto row_at   = [&](const int r) { return R  == 1 ? row0 : min(row0 + r, job.nrows - 1); };
    const auto token_at = [&](const int t) { return NT == 1 ? 0    : min(int(blockIdx.y*NT) + t, a.input.ntokens - 1); };

    const auto load = [&](const float * from, const int j, const float absent) {
        const int i = j*MMV_FLOAT_THREADS + threadIdx.x;
        return from && 4*i < a.input.ncols ? __ldcg((const float4 *) from + i) : make_float4(absent, absent, absent, absent);
    };

    float4 w[R*N];
    if (job.type == GGML_TYPE_F32) {
#pragma unroll
        for (int j = 0; j < R*N; ++j) {
            w[j] = load((const float *) job.w[0] + row_at(j/N)*a.input.ncols, j % N, 0.0f);
        }
    } else {
#pragma unroll
        for (int j = 0; j < R*N; ++j) {
            const int   i    = j % N*MMV_FLOAT_THREADS + threadIdx.x;
            const uint2 bits = 4*i < a.input.ncols ? __ldcg((const uint2 *) job.w[0] + row_at(j/N)*a.input.ncols/4 + i) : uint2{};

            w[j] = job.type == GGML_TYPE_F16 ? mmv_half_unpack<GGML_TYPE_F16>(bits.x, bits.y) : mmv_half_unpack<GGML_TYPE_BF16>(bits.x, bits.y);
        }
    }
#pragma unroll
    for (int j = 0; j < N; ++j) {
        const float4 gain = load(a.input.gain, j, 1.0f);
#pragma unroll
        for (int k = j; k < R*N; k += N) {
            w[k] = make_float4(w[k].x*gain.x, w[k].y*gain.y, w[k].z*gain.z, w[k].w*gain.w);
        }
    }

    // the result that this thread finishes
    const int own_row   = threadIdx.x/NT % R;
    const int own_token = threadIdx.x % NT;
    const int row       = row_at(own_row);
    const int token     = token_at(own_token);

    ggml_cuda_pdl_sync();

    const float add0 = job.add[0] ? __ldcg(job.add[0] + token*job.add_stride[0] + row) : 0.0f;
    const float add1 = job.add[1] ? __ldcg(job.add[1] + token*job.add_stride[1] + row) : 0.0f;
    const float gate = job.gate   ? __ldcg(job.gate + token)                           : INFINITY;

    float own[R + 1][NT] = {};
#pragma unroll
    for (int t = 0; t < NT; ++t) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
            const float4 x = load(a.input.x + token_at(t)*a.input.ncols, j, 0.0f);
#pragma unroll
            for (int r = 0; r <= R; ++r) {
                own[r][t] += mmv_half_dot(x, r < R ? w[r*N + j] : x);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < (R + 1)*NT; ++i) {
        sums[i/NT][i % NT][threadIdx.x / WARP_SIZE] = warp_reduce_sum(own[i/NT][i % NT]);
    }
    __syncthreads();

    if (threadIdx.x < R*NT && row0 + own_row < job.nrows && int(blockIdx.y*NT) + own_token < a.input.ntokens) {
        float sum     = 0.0f;
        float squares = 0.0f;
#pragma unroll
        for (int i = 0; i < MMV_FLOAT_THREADS/WARP_SIZE; ++i) {
            sum     += sums[own_row][own_token][i];
            squares += sums[R][own_token][i];
        }
        const float factor = a.input.gain ? a.input.scale*rsqrtf(squares/a.input.ncols + a.input.eps) : 1.0f;

        job.dst[token*job.nrows + row] = mmv_stream_result(job, false, 0, sum*factor/(1.0f + expf(-gate)), 0.0f, add0, add1);
    }
}

template <int N, int NT, int R>
static void mmv_float_launch_as(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, const bool overlap) {
    dim3 grid(0, (args.input.ntokens + NT - 1)/NT);
    for (int i = 0; i < args.n_jobs; ++i) {
        grid.x += (args.jobs[i].nrows + R - 1)/R;
    }
    ggml_cuda_launch_early<mul_mat_vec_float_rows<N, NT, R>>(ctx, grid, MMV_FLOAT_THREADS, 0, overlap, args);
}

// With many results, reading the input for each row would take most of the time. Rows then share it, as far as they fit.
template <int N>
static void mmv_float_launch(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, const bool overlap) {
    constexpr int NT = MMV_STREAM_MAX_TOKENS;

    const bool many = mmv_float_rows(args)*args.input.ntokens > 2*NT*ggml_cuda_card_of(ctx.device).nsm;

    const auto launch = args.input.ntokens == 1 ? mmv_float_launch_as<N, 1, 1> :
                        many                    ? mmv_float_launch_as<N, NT, MMV_FLOAT_LOADS/N> : mmv_float_launch_as<N, NT, 1>;
    launch(ctx, args, overlap);
}

void ggml_cuda_mmv_float(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, const bool overlap) {
    const auto launch = 4*args.input.ncols <= MMV_FLOAT_MAX_COLS ? mmv_float_launch<MMV_FLOAT_LOADS/4> :
                        2*args.input.ncols <= MMV_FLOAT_MAX_COLS ? mmv_float_launch<MMV_FLOAT_LOADS/2> : mmv_float_launch<MMV_FLOAT_LOADS>;
    launch(ctx, args, overlap);
}

#else

void ggml_cuda_mmv_float(ggml_backend_cuda_context &, const mmv_stream_args &, bool) {
    GGML_ABORT("not supported");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
