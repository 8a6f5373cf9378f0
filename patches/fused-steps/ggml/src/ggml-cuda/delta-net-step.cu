#include "delta-net-step.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "state-cells.cuh"

// A block has one value head of one sequence, whose state it takes into registers before the projections exist.
// Its four runs of 128 threads bring Q, K, V and the gate of every token. Then 8 threads work on each column of the
// state, token after token, with no barrier between them.

// What a block keeps of a token in shared memory.
struct __align__(16) delta_net_token {
    float vectors[4][DELTA_NET_STEP_HEAD];           // Q, K, V and later the result, the gate times the gain
    float inputs [3][DELTA_NET_STEP_HEAD];           // of the convolution
    float squares[4][DELTA_NET_STEP_HEAD/WARP_SIZE]; // of the vectors, summed by each warp
    float decay;
    float beta;
};

#ifdef AMPERE_MMA_AVAILABLE
static __device__ __forceinline__ float delta_net_dot(const float4 u, const float4 v, const float sum = 0.0f) {
    return sum + u.x*v.x + u.y*v.y + u.z*v.z + u.w*v.w;
}

static __device__ __forceinline__ const float * delta_net_value(const delta_net_step_input & input, const int token, const int i) {
    return input.values + token*input.token_stride + i/input.run*input.run_stride + i % input.run;
}

// A thread's part of a head's state.
struct delta_net_state {
    static constexpr int S       = DELTA_NET_STEP_HEAD;
    static constexpr int GROUP   = 8;
    static constexpr int COLUMNS = S/(4*S/GROUP);
    static constexpr int N       = S/GROUP/4;

    float4 s[COLUMNS][N];

    static __device__ __forceinline__ int column(const int c) { return c*S/COLUMNS + threadIdx.x/GROUP; }
    static __device__ __forceinline__ int piece (const int j) { return j*GROUP + threadIdx.x % GROUP; }

    // in vectors of 4 floats
    static __device__ __forceinline__ int first_of_thread() { return column(0)*(S/4) + piece(0); }
    static __device__ constexpr int offset(const int c, const int j) { return c*S/COLUMNS*(S/4) + j*GROUP; }

    __device__ __forceinline__ void load(const float * head) {
        const float4 * first = (const float4 *) head + first_of_thread();
#pragma unroll
        for (int p = 0; p < COLUMNS*N; ++p) {
            s[p/N][p%N] = __ldcg(first + offset(p/N, p%N));
        }
    }

    // Takes in a token, and puts the result in the place of its V. The new state also goes to head, if it is kept.
    __device__ __forceinline__ void advance(const delta_net_step_args & a, delta_net_token & token, const bool kept, float * head) {
        const auto get = [&](const int vector, const int j) { return ((const float4 *) token.vectors[vector])[piece(j)]; };

        const auto factor_of = [&](const int vector) {
            const float4 v = *(const float4 *) token.squares[vector];
            return a.qk_scale[vector]*rsqrtf((v.x + v.y + v.z + v.w)/S + a.qk_eps[vector]);
        };
        const float k_factor = factor_of(1);
        const float decay    = token.decay;

        float delta[COLUMNS] = {};
#pragma unroll
        for (int p = 0; p < COLUMNS*N; ++p) {
            delta[p % COLUMNS] = delta_net_dot(s[p % COLUMNS][p/COLUMNS], get(1, p/COLUMNS), delta[p % COLUMNS]);
        }
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            delta[c] = k_factor*token.beta*(token.vectors[2][column(c)] - decay*k_factor*warp_reduce_sum<GROUP>(delta[c]));
        }
        __syncwarp();

        float result[COLUMNS] = {};
#pragma unroll
        for (int j = 0; j < N; ++j) {
            const float4 q = get(0, j);
            const float4 k = get(1, j);
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) {
                float4 & v = s[c][j];

                v = make_float4(decay*v.x + delta[c]*k.x, decay*v.y + delta[c]*k.y, decay*v.z + delta[c]*k.z, decay*v.w + delta[c]*k.w);
                result[c] = delta_net_dot(v, q, result[c]);
            }
        }
        if (kept) {
            float4 * first = ggml_cuda_pin((float4 *) head + first_of_thread());
#pragma unroll
            for (int p = 0; p < COLUMNS*N; ++p) {
                __stcg(first + offset(p/N, p%N), s[p/N][p%N]);
            }
        }

        const float q_factor = factor_of(0)*rsqrtf(S);
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            result[c] = warp_reduce_sum<GROUP>(result[c]);
            if (threadIdx.x % GROUP == 0) {
                token.vectors[2][column(c)] = result[c]*q_factor;
            }
        }
    }
};
#endif // AMPERE_MMA_AVAILABLE

// grid: value heads, sequences. The inputs of BATCH tokens are in flight together, and 1 is for a single token.
template <int BATCH>
__launch_bounds__(4*DELTA_NET_STEP_HEAD, 2)
static __global__ void delta_net_step(const GGML_CUDA_GRID_CONSTANT delta_net_step_args a) {
#ifdef AMPERE_MMA_AVAILABLE
    constexpr int S = DELTA_NET_STEP_HEAD;

    extern __shared__ delta_net_token delta_net_tokens[];

    delta_net_token * tokens = delta_net_tokens;

    ggml_cuda_pdl_lc();

    const int n_tokens = BATCH == 1 ? 1 : a.n_tokens;
    const int n_slots  = BATCH == 1 ? 1 : a.n_slots;

    const int head  = blockIdx.x;
    const int seq   = blockIdx.y;
    const int which = threadIdx.x / S;
    const int i     = threadIdx.x % S;

    const int channel = (which*a.n_heads_k + (which < 2 ? head/a.repeat % a.n_heads_k : head))*S + i;
    const int source  = state_cells_source(a.cells, seq);

    delta_net_state state;
    state.load(a.states.rows + source*a.states.row_size + head*S*S);

    // The convolution is summed ahead: pending[j] is what the inputs so far add to the token after j more. That of the
    // gate changes nothing.
    float  past[2]    = {};
    float  pending[3] = {};
    float4 w          = make_float4(0.0f, 0.0f, 0.0f, 1.0f);
    if (which < 3) {
        const float * window = a.windows.rows + source*a.windows.row_size + 3*channel;

        w          = ((const float4 *) a.conv_weights)[channel];
        past[0]    = __ldcg(window + 1);
        past[1]    = __ldcg(window + 2);
        pending[0] = __ldcg(window)*w.x + past[0]*w.y + past[1]*w.z;
        pending[1] = past[0]*w.x + past[1]*w.y;
        pending[2] = past[1]*w.x;
    }
    const float gain         = which == 3 ? a.gain[i] : 1.0f;
    const float alpha_bias   = a.alpha_bias[head];
    const float alpha_factor = a.alpha_factor[head];

    const delta_net_step_input & mine = which < 3 ? a.qkv : a.z;

    const float * input  = ggml_cuda_pin(delta_net_value(mine, seq*n_tokens, which < 3 ? channel : head*S + i));
    const int     stride = mine.token_stride;

    // two threads for each token bring its alpha and its beta
    const bool    has_gate = which == 3 && i < 2*n_tokens;
    const float * gate_at  = ggml_cuda_pin(delta_net_value(i % 2 ? a.beta : a.alpha, seq*n_tokens + min(i/2, n_tokens - 1), head));

    // this reads nothing, but keeps the compiler from working the addresses out after the wait
    asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" :: "l"(input), "l"(gate_at));

    ggml_cuda_pdl_sync();

    const float gate = __ldcg(gate_at);

#pragma unroll 1
    for (int t0 = 0; t0 < n_tokens; t0 += BATCH) {
        float x[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            x[b] = __ldcg(input + min(t0 + b, n_tokens - 1)*stride);
        }
        __syncwarp(); // or the compiler saves a register, and waits for one load before it starts the last
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            delta_net_token & token = tokens[t0 + b];

            const float sum = pending[0] + x[b]*w.w;
            const float y   = gain*(which == 3 && a.sigmoid ? 1.0f : sum)/(1.0f + expf(-sum));

            pending[0] = pending[1] + x[b]*w.z;
            pending[1] = pending[2] + x[b]*w.y;
            pending[2] = x[b]*w.x;

            token.vectors[which][i] = y;
            if (which < 3) {
                token.inputs[which][i] = x[b];
            }
            x[b] = y*y;
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            x[b] = warp_reduce_sum(x[b]);
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            if (i % WARP_SIZE == 0) {
                tokens[t0 + b].squares[which][i/WARP_SIZE] = x[b];
            }
        }
    }
    if (has_gate && i % 2) {
        tokens[i/2].beta = 1.0f/(1.0f + expf(-gate));
    } else if (has_gate) {
        const float alpha = gate + alpha_bias;
        tokens[i/2].decay = expf(alpha_factor*(alpha > 20.0f ? alpha : logf(1.0f + expf(alpha))));
    }
    __syncthreads();

    // Several blocks read the window of a key head, and the last to have done so moves it on.
    const uint32_t n_others = a.n_sharers - 1;

    uint32_t earlier = n_others;
    if (which < 2 && i % WARP_SIZE == 0) {
        earlier = atomicInc((uint32_t *) a.counts + (seq*2*a.n_heads_k*S + channel)/WARP_SIZE, n_others);
    }

#pragma unroll 1
    for (int t = 0; t < n_tokens; ++t) {
        const int slot = n_tokens - 1 - t;
        const int row  = state_cells_target(a.cells, seq, slot);

        state.advance(a, tokens[t], slot < n_slots, a.states.rows + row*a.states.row_size + head*S*S);
    }
    __syncthreads();

    // the gated norm
#pragma unroll 1
    for (int t = 3 - which; t < n_tokens; t += 4) {
        const float * result = tokens[t].vectors[2];
        const float4  v      = ((const float4 *) result)[i % WARP_SIZE];
        const float   factor = rsqrtf(warp_reduce_sum(delta_net_dot(v, v))/S + a.eps);

        a.dst[((seq*n_tokens + t)*a.n_heads_v + head)*S + i] = result[i]*factor*tokens[t].vectors[3][i];
    }

    if (which < 3 && __shfl_sync(0xFFFFFFFF, earlier, 0) == n_others) {
#pragma unroll 1
        for (int slot = 0; slot < n_slots; ++slot) {
            float * window = a.windows.rows + state_cells_target(a.cells, seq, slot)*a.windows.row_size + 3*channel;
#pragma unroll
            for (int j = 0; j < 3; ++j) {
                const int t = n_tokens - slot - 3 + j;

                window[j] = t >= 0 ? tokens[t].inputs[which][i] : t == -1 ? past[1] : past[0];
            }
        }
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

template <int BATCH>
static void delta_net_launch(ggml_backend_cuda_context & ctx, const delta_net_step_args & args, const bool overlap) {
    const ggml_cuda_card card = ggml_cuda_card_of(ctx.device);
    const dim3           grid(args.n_heads_v, args.cells.n_seqs);

    // Blocks go to the first SMs that become free, and two on one SM take twice as long to write their states. So where
    // each can have an SM, it asks for over half of it. A single token's block shares one with the products instead.
    const bool alone = args.n_tokens*args.cells.n_seqs > 1 && int(grid.x*grid.y) <= card.nsm;

    const size_t shmem = std::max<size_t>(GGML_PAD(args.n_tokens, BATCH)*sizeof(delta_net_token), alone ? card.shared/2 + 1024 : 0);

    ggml_cuda_launch_early<delta_net_step<BATCH>>(ctx, grid, 4*DELTA_NET_STEP_HEAD, shmem, overlap, args);
}

void ggml_cuda_delta_net_step(ggml_backend_cuda_context & ctx, const delta_net_step_args & args, const bool overlap) {
    (args.n_tokens == 1 ? delta_net_launch<1> : delta_net_launch<4>)(ctx, args, overlap);
}

#else

void ggml_cuda_delta_net_step(ggml_backend_cuda_context &, const delta_net_step_args &, bool) {
    GGML_ABORT("not supported");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
