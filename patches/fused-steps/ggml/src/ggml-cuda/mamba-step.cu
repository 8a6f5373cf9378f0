#include "mamba-step.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "unary.cuh"

static constexpr int MAMBA_THREADS  = 2 * MAMBA_STEP_MAX_STATE;
static constexpr int MAMBA_TEAM     = 8;  // threads for a channel
static constexpr int MAMBA_CHANNELS = MAMBA_THREADS / MAMBA_TEAM;

#ifdef AMPERE_MMA_AVAILABLE
// One channel of the convolution, which has done all that it can without the new value.
struct mamba_window {
    float past[2];
    float sum;
    float weight;

    __device__ mamba_window(const mamba_step_args & a, const int channel) {
        const float * window = a.conv.all + __ldcg(a.conv.row) * a.conv.row_size + 3 * channel;
        const float4  w      = __ldcg((const float4 *) a.conv_weights + channel);

        past[0] = __ldcg(window + 1);
        past[1] = __ldcg(window + 2);
        sum     = ggml_cuda_pin(__ldcg(window) * w.x + past[0] * w.y + past[1] * w.z + __ldcg(a.conv_bias + channel));
        weight  = w.w;
    }

    __device__ float result(const float value) const { return ggml_cuda_op_silu_single(sum + value * weight); }

    __device__ void move_on(const mamba_step_args & a, const int channel, const float value) const {
        a.conv.next[3 * channel + 0] = past[0];
        a.conv.next[3 * channel + 1] = past[1];
        a.conv.next[3 * channel + 2] = value;
    }
};
#endif  // AMPERE_MMA_AVAILABLE

// A block has some channels of one group, whose states it takes into registers before the token's projections exist.
// The blocks of a group all work out its B and C. The last of them to finish moves that window on, and norms the group.
//
// grid: runs of channels; groups
template <int N>
__launch_bounds__(MAMBA_THREADS, N <= 4 ? 2 : 1) static __global__
    void mamba_step(const GGML_CUDA_GRID_CONSTANT mamba_step_args a) {
#ifdef AMPERE_MMA_AVAILABLE
    __shared__ __align__(16) float vectors[MAMBA_THREADS];  // B, then C
    __shared__ float               squares[MAMBA_THREADS / WARP_SIZE];
    __shared__ bool                is_last;

    ggml_cuda_pdl_lc();

    const int S          = a.state_size;
    const int inner      = a.n_heads * a.head_size;
    const int group_size = inner / a.n_groups;
    const int group0     = blockIdx.y * group_size;
    const int member     = threadIdx.x % MAMBA_TEAM;

    // A thread beyond the group or its vectors repeats the last, and writes nothing.
    const int  in_group = blockIdx.x * MAMBA_CHANNELS + threadIdx.x / MAMBA_TEAM;
    const bool inside   = in_group < group_size;
    const int  channel  = group0 + min(in_group, group_size - 1);
    const int  head     = channel / a.head_size;
    const int  in_bc    = min(int(threadIdx.x), 2 * S - 1);
    const int  shared   = inner + (blockIdx.y + (in_bc < S ? 0 : a.n_groups - 1)) * S + in_bc;

    const auto used = [&](const int j) { return 4 * MAMBA_TEAM * j < S; };

    float4 s[N];
    {
        const float4 * state =
            (const float4 *) (a.state.all + __ldcg(a.state.row) * a.state.row_size + channel * S) + member;
#pragma unroll
        for (int j = 0; j < N; ++j) {
            s[j] = used(j) ? __ldcg(state + j * MAMBA_TEAM) : float4{};
        }
    }

    const mamba_window x_window(a, channel);
    const mamba_window bc_window(a, shared);

    const float dt_bias = __ldcg(a.dt_bias + head);
    const float rate    = __ldcg(a.decay + head);
    const float skip    = __ldcg(a.skip + head);
    const float gain    = a.gain && int(threadIdx.x) < group_size ? __ldcg(a.gain + group0 + threadIdx.x) : 0.0f;

    ggml_cuda_pdl_sync();

    const float bc_new = __ldcg(a.xbc + shared);
    const float x_new  = __ldcg(a.xbc + channel);
    const float z      = __ldcg(a.z + channel);
    const float raw_dt = __ldcg(a.dt + head) + dt_bias;

    vectors[threadIdx.x] = bc_window.result(bc_new);

    const float x     = x_window.result(x_new);
    const float dt    = raw_dt > 20.0f ? raw_dt : log1pf(expf(raw_dt));
    const float decay = expf(dt * rate);
    const float input = x * dt;
    __syncthreads();

    float y = 0.0f;
#pragma unroll
    for (int j = 0; j < N; ++j) {
        if (used(j)) {
            const float4 b = ((const float4 *) vectors)[j * MAMBA_TEAM + member];
            const float4 c = ((const float4 *) (vectors + S))[j * MAMBA_TEAM + member];

            s[j] = make_float4(s[j].x * decay + b.x * input, s[j].y * decay + b.y * input, s[j].z * decay + b.z * input,
                               s[j].w * decay + b.w * input);
            y += s[j].x * c.x + s[j].y * c.y + s[j].z * c.z + s[j].w * c.w;
        }
    }
    y = warp_reduce_sum<MAMBA_TEAM>(y);

    if (inside && member == 0) {
        a.dst[channel] = (y + x * skip) * ggml_cuda_op_silu_single(z);
    }
    __syncthreads();

    // the count wraps to 0 for the next layer
    if (threadIdx.x == 0) {
        uint32_t finished;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(finished)
                     : "l"((uint32_t *) a.counts + blockIdx.y), "r"(gridDim.x - 1)
                     : "memory");
        is_last = finished == gridDim.x - 1;
    }
    __syncthreads();

    const bool norms = is_last && a.gain;

    float * const results = a.dst + group0;
    const float   first   = norms && int(threadIdx.x) < group_size ? __ldcg(results + threadIdx.x) : 0.0f;

    // the states are written only now, so that the count does not wait for them
    if (inside) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
            if (used(j)) {
                ((float4 *) (a.state.next + channel * S))[j * MAMBA_TEAM + member] = s[j];
            }
        }
        if (member == 0) {
            x_window.move_on(a, channel, x_new);
        }
    }
    if (is_last && int(threadIdx.x) < 2 * S) {
        bc_window.move_on(a, shared, bc_new);
    }
    if (!norms) {
        return;
    }

    float sum = first * first;
#pragma unroll 4
    for (int i = threadIdx.x + MAMBA_THREADS; i < group_size; i += MAMBA_THREADS) {
        const float value = __ldcg(results + i);
        sum += value * value;
    }
    squares[threadIdx.x / WARP_SIZE] = warp_reduce_sum(sum);
    __syncthreads();

    constexpr int WARPS = MAMBA_THREADS / WARP_SIZE;

    const float factor = rsqrtf(warp_reduce_sum<WARPS>(squares[threadIdx.x % WARPS]) / group_size + a.eps);

    if (int(threadIdx.x) < group_size) {
        results[threadIdx.x] = first * factor * gain;
    }
    for (int i = threadIdx.x + MAMBA_THREADS; i < group_size; i += MAMBA_THREADS) {
        results[i] = __ldcg(results + i) * factor * __ldcg(a.gain + group0 + i);
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

void ggml_cuda_mamba_step(ggml_backend_cuda_context & ctx, const mamba_step_args & args, const bool overlap) {
    constexpr int N = MAMBA_STEP_MAX_STATE / MAMBA_TEAM / 4;

    const int  group_size = args.n_heads * args.head_size / args.n_groups;
    const dim3 grid((group_size + MAMBA_CHANNELS - 1) / MAMBA_CHANNELS, args.n_groups);

    const auto launch = 2 * args.state_size <= MAMBA_STEP_MAX_STATE ?
                            ggml_cuda_launch_early<mamba_step<N / 2>, mamba_step_args> :
                            ggml_cuda_launch_early<mamba_step<N>, mamba_step_args>;

    launch(ctx, grid, MAMBA_THREADS, 0, overlap, args);
}

#else

void ggml_cuda_mamba_step(ggml_backend_cuda_context &, const mamba_step_args &, bool) {
    GGML_ABORT("not supported");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
