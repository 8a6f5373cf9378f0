#pragma once

// Large F16 and BF16 matrices times the vector of one token. They need no unpacking to speak of, so they go straight
// from memory to registers. A block keeps the input in shared memory, and each of its warps takes whole rows.

#include "common.cuh"
#include "mmv-stream.h"

constexpr int MMV_HALF_THREADS  = 512;
constexpr int MMV_HALF_LOADS    = 8;      // of 16 bytes that a thread has on their way
constexpr int MMV_HALF_MAX_COLS = 24576;  // as floats within 99 KiB

static bool mmv_half_supported(const mmv_stream_args & args) {
    const ggml_type type = args.jobs[0].type;

    return args.input.ntokens == 1 && args.input.ncols % 8 == 0 && args.input.ncols <= MMV_HALF_MAX_COLS &&
           (type == GGML_TYPE_F16 || type == GGML_TYPE_BF16) &&
           std::all_of(args.jobs, args.jobs + args.n_jobs, [&](const mmv_stream_job & job) {
               return job.type == type && (job.kind == MMV_STREAM_PLAIN || job.kind == MMV_STREAM_GLU);
           });
}

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "mmv-stream-result.cuh"

template <ggml_type type>
static __device__ __forceinline__ float4 mmv_half_unpack(const uint32_t low, const uint32_t high) {
    const auto value = [](const uint32_t bits, const int half) {
        return type == GGML_TYPE_F16 ? __half2float(__ushort_as_half(bits >> (16 * half))) :
                                       __uint_as_float(half ? bits & 0xFFFF0000 : bits << 16);
    };
    return make_float4(value(low, 0), value(low, 1), value(high, 0), value(high, 1));
}

static __device__ __forceinline__ float mmv_half_dot(const float4 a, const float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

static __host__ __device__ int mmv_half_rows(const mmv_stream_args & args) {
    int nrows = 0;
    for (int i = 0; i < args.n_jobs; ++i) {
        nrows += args.jobs[i].nrows;
    }
    return nrows;
}

template <ggml_type type>
__launch_bounds__(MMV_HALF_THREADS, 2) static __global__
    void mul_mat_vec_half(const GGML_CUDA_GRID_CONSTANT mmv_stream_args a) {
    constexpr int WARPS = MMV_HALF_THREADS / WARP_SIZE;

    // of each 8 columns the first four, and then the others, so that a warp's reads are adjacent
    extern __shared__ float4 mmv_half_input[];
    __shared__ float         squares[WARPS];

    ggml_cuda_pdl_lc();

    const int n    = a.input.ncols / 8;
    const int lane = threadIdx.x % WARP_SIZE;

    // the warp's place: a row of a job's matrix, and a column
    int index  = 0;
    int row    = blockIdx.x + threadIdx.x / WARP_SIZE * gridDim.x;
    int matrix = 0;
    int at     = 0;

    uint4 w[MMV_HALF_LOADS];

    const auto ask = [&] {
        for (; index < a.n_jobs && row >= a.jobs[index].nrows; ++index) {
            row -= a.jobs[index].nrows;
        }
        if (index < a.n_jobs) {
            const uint4 * from = (const uint4 *) a.jobs[index].w[matrix] + size_t(row) * n + at + lane;
#pragma unroll
            for (int j = 0; j < MMV_HALF_LOADS; ++j) {
                w[j] = at + j * WARP_SIZE + lane < n ? __ldcs(from + j * WARP_SIZE) : uint4{};
            }
        }
    };
    ask();

    ggml_cuda_pdl_sync();

    float sum = 0.0f;
#pragma unroll 2
    for (int i = threadIdx.x; i < 2 * n; i += MMV_HALF_THREADS) {
        const float4 x    = __ldcg((const float4 *) a.input.x + i);
        const float4 gain = a.input.gain ? __ldcg((const float4 *) a.input.gain + i) : make_float4(1, 1, 1, 1);

        sum += mmv_half_dot(x, x);
        mmv_half_input[i % 2 * n + i / 2] = make_float4(x.x * gain.x, x.y * gain.y, x.z * gain.z, x.w * gain.w);
    }
    squares[threadIdx.x / WARP_SIZE] = warp_reduce_sum(sum);
    __syncthreads();

    sum = warp_reduce_sum<WARPS>(squares[lane % WARPS]);

    const float factor = a.input.gain ? a.input.scale * rsqrtf(sum / a.input.ncols + a.input.eps) : 1.0f;

    float first = 0.0f;  // the product with the gate
    for (sum = 0.0f; index < a.n_jobs; ask()) {
#pragma unroll
        for (int j = 0; j < MMV_HALF_LOADS; ++j) {
            if (const int i = at + j * WARP_SIZE + lane; i < n) {
                sum += mmv_half_dot(mmv_half_unpack<type>(w[j].x, w[j].y), mmv_half_input[i]) +
                       mmv_half_dot(mmv_half_unpack<type>(w[j].z, w[j].w), mmv_half_input[n + i]);
            }
        }
        at += MMV_HALF_LOADS * WARP_SIZE;
        if (at < n) {
            continue;
        }

        const mmv_stream_job & job    = a.jobs[index];
        const bool             paired = job.kind == MMV_STREAM_GLU;
        const float            total  = warp_reduce_sum(sum) * factor;

        at  = 0;
        sum = 0.0f;
        if (paired && matrix == 0) {
            first  = total;
            matrix = 1;
            continue;
        }
        if (lane == 0) {
            const float add0 = job.add[0] ? __ldcg(job.add[0] + row) : 0.0f;
            const float add1 = job.add[1] ? __ldcg(job.add[1] + row) : 0.0f;
            const float last = job.gate ? total / (1.0f + expf(-__ldcg(job.gate))) : total;

            job.dst[row] = mmv_stream_result(job, paired, 0, paired ? first : 0.0f, last, add0, add1);
        }
        matrix = 0;
        row += WARPS * gridDim.x;
    }
}

static void mmv_half_launch(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, const bool overlap) {
    const ggml_cuda_card card = ggml_cuda_card_of(ctx.device);

    // two blocks on an SM, where their inputs fit
    const int size     = args.input.ncols * sizeof(float);
    const int n_blocks = std::min((2 * (size + 1024) <= card.shared ? 2 : 1) * card.nsm, mmv_half_rows(args));

    const auto launch = args.jobs[0].type == GGML_TYPE_F16 ?
                            ggml_cuda_launch_early<mul_mat_vec_half<GGML_TYPE_F16>, mmv_stream_args> :
                            ggml_cuda_launch_early<mul_mat_vec_half<GGML_TYPE_BF16>, mmv_stream_args>;

    launch(ctx, n_blocks, MMV_HALF_THREADS, size, overlap, args);
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
