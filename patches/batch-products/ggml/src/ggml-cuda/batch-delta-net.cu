// With G the sum of a chunk's decays up to a token, and S the state before the chunk:
//
//   U = beta (V - e^G K S - A U)   A[i][j] = (K K')[i][j] e^(G[i] - G[j]), for j < i
//   O = e^G Q S + P U              P[i][j] = (Q K')[i][j] e^(G[i] - G[j]), for j <= i
//   S = e^G[last] S + K' (e^(G[last] - G) U)
//
// U is found 16 tokens at a time. For that, T = inverse(1 + beta A) beta is worked out for the blocks on A's diagonal.
//
// The recurrence works out the transposes. A warp then owns 16 values, and each of its results is the next product's
// left operand as it lies in the registers. Matrices are panels of 64 rows by 64, in the order of batch_input_offset.

#include "batch-delta-net.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "batch-ptx.cuh"
#include "unary.cuh"

constexpr int BATCH_CHUNK       = batch_chunks::most;
constexpr int BATCH_RUN         = 8;  // tokens that a warp convolves
constexpr int BATCH_NET_THREADS = 4 * WARP_SIZE;
constexpr int BATCH_PANEL       = 128 * BATCH_CHUNK;  // bytes
constexpr int BATCH_HEAD_BYTES  = 2 * BATCH_PANEL;    // q and k as panels, and v as [run][value][token]

struct batch_solved {
    char  corrects[BATCH_PANEL];  // T' on the diagonal, and -A' beside it
    char  sees[BATCH_PANEL];      // P'
    float since_start[BATCH_CHUNK];
    float until_end[BATCH_CHUNK];
};

struct batch_recur_stage {
    char         q[BATCH_HEAD_BYTES];
    char         k[BATCH_HEAD_BYTES];
    batch_solved solved;
};

#ifdef AMPERE_MMA_AVAILABLE

// In all three kernels, blockIdx.z is the sequence.
static __device__ __forceinline__ char * batch_head(const batch_delta_net_args & args, const int chunk,
                                                    const int head) {
    const int heads = 2 * args.key_heads + args.value_heads;
    return args.heads + (size_t(blockIdx.z * args.chunks.count() + chunk) * heads + head) * BATCH_HEAD_BYTES;
}

static __device__ __forceinline__ batch_solved * batch_solved_of(const batch_delta_net_args & args, const int chunk,
                                                                 const int head) {
    return (batch_solved *) args.solved + (blockIdx.z * args.chunks.count() + chunk) * args.value_heads + head;
}

template <int bytes>
static __device__ __forceinline__ void batch_fetch(const void * to, const void * from) {
#pragma unroll
    for (int i = 0; i < bytes; i += 16 * BATCH_NET_THREADS) {
        const int at = i + 16 * threadIdx.x;
        if (i + 16 * BATCH_NET_THREADS <= bytes || at < bytes) {
            batch_copy_16(__cvta_generic_to_shared(to) + at, (const char *) from + at);
        }
    }
}

static __device__ __forceinline__ void batch_await_fetches() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Four matrices of 8 by 8, for each of which eight lanes name the rows.
template <bool transposed>
static __device__ __forceinline__ void batch_load(uint32_t (&x)[4], const char * panels, const int row,
                                                  const int piece) {
    const uint32_t at = __cvta_generic_to_shared(panels) + piece / 8 * BATCH_PANEL + batch_input_offset(row, piece % 8);
    if constexpr (transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 { %0, %1, %2, %3 }, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(at)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 { %0, %1, %2, %3 }, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(at)
                     : "memory");
    }
}

// Adds to the columns of sums from 16 * first to 16 * end the product of a with 16 columns of the matrix, transposed,
// or else with 16 of its rows. The layout of the sums is that of batch-mma.cuh.
template <bool by_columns, int n>
static __device__ __forceinline__ void batch_step(float (&sums)[n], const uint32_t (&a)[4], const char * matrix,
                                                  const unsigned step, const int first = 0, const int end = n / 8) {
    const unsigned lane = threadIdx.x % WARP_SIZE;
#pragma unroll
    for (int j = 0; j < n / 8; ++j) {
        if (j < first || j >= end) {
            continue;
        }
        uint32_t b[4];
        if constexpr (by_columns) {
            batch_load<false>(b, matrix, 16 * j + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
        } else {
            batch_load<true>(b, matrix, 16 * step + lane % 16, 2 * j + lane / 16);
        }
        batch_mma(sums + 8 * j, a, b[0], b[1]);
        batch_mma(sums + 8 * j + 4, a, b[2], b[3]);
    }
}

// 16 columns of sums as a left operand.
template <int n>
static __device__ __forceinline__ void batch_operand_of(uint32_t (&a)[4], const float (&sums)[n], const int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        a[i] = batch_pack(sums[8 * step + 2 * i], sums[8 * step + 2 * i + 1]);
    }
}

static __device__ __forceinline__ void batch_scale_tokens(float (&sums)[BATCH_CHUNK / 2], const float * factors) {
#pragma unroll
    for (int i = 0; i < BATCH_CHUNK / 2; i += 2) {
        const float2 pair = ((const float2 *) factors)[i / 4 * 4 + threadIdx.x % 4];
        sums[i] *= pair.x;
        sums[i + 1] *= pair.y;
    }
}

#endif  // AMPERE_MMA_AVAILABLE

// A lane has four channels. The tokens that pad a chunk become zeros.
static __global__ void __launch_bounds__(BATCH_CHUNK / BATCH_RUN * WARP_SIZE)
    batch_net_convolve(const GGML_CUDA_GRID_CONSTANT batch_delta_net_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    constexpr int before = BATCH_NET_TAPS - 1;

    const int head    = blockIdx.x;
    const int lane    = threadIdx.x % WARP_SIZE;
    const int run     = threadIdx.x / WARP_SIZE;
    const int channel = head * BATCH_NET_HEAD + 4 * lane;
    const int first   = args.chunks.first(blockIdx.y) + BATCH_RUN * run;
    const int length  = args.chunks.length(blockIdx.y) - BATCH_RUN * run;

    const size_t row = size_t(blockIdx.z) * gridDim.x * BATCH_NET_HEAD + channel;  // of the windows

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    __align__(16) float x[before + BATCH_RUN][4] = {};
#pragma unroll
    for (int i = 0; i < before + BATCH_RUN; ++i) {
        const int token = first + i - before;
        if (i < before && token < 0) {
#pragma unroll
            for (int c = 0; c < 4; ++c) {
                x[i][c] = args.window[(row + c) * before + before + token];
            }
        } else if (i - before < length) {
            ggml_cuda_memcpy_1<16>(x[i],
                                   args.x + blockIdx.z * args.sequence_stride + token * args.token_stride + channel);
        }
    }

    float y[BATCH_RUN][4];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
        const float4 w = ((const float4 *) args.taps)[channel + c];
#pragma unroll
        for (int t = 0; t < BATCH_RUN; ++t) {
            const float sum = w.x * x[t][c] + w.y * x[t + 1][c] + w.z * x[t + 2][c] + w.w * x[t + 3][c];
            y[t][c]         = t < length ? ggml_cuda_op_silu_single(sum) : 0.0f;

            if (t < length && first + t >= args.chunks.tokens - args.chunks.singles - before) {
                args.joined[(row + c) * (before + args.chunks.tokens) + before + first + t] = x[before + t][c];
            }
        }
    }

    char * const to = batch_head(args, blockIdx.y, head);
    if (head >= 2 * args.key_heads) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
            ((uint4 *) to)[run * BATCH_NET_HEAD + 4 * lane + c] =
                make_uint4(batch_pack(y[0][c], y[1][c]), batch_pack(y[2][c], y[3][c]), batch_pack(y[4][c], y[5][c]),
                           batch_pack(y[6][c], y[7][c]));
        }
        return;
    }
    const int which = head >= args.key_heads;
#pragma unroll
    for (int t = 0; t < BATCH_RUN; ++t) {
        const float squares =
            warp_reduce_sum(y[t][0] * y[t][0] + y[t][1] * y[t][1] + y[t][2] * y[t][2] + y[t][3] * y[t][3]);
        const float f = t < length ? args.scale[which] * rsqrtf(squares / BATCH_NET_HEAD + args.eps[which]) : 0.0f;

        *(uint2 *) (to + lane / 16 * BATCH_PANEL + batch_input_offset(BATCH_RUN * run + t, lane / 2 % 8) +
                    lane % 2 * 8) =
            make_uint2(batch_pack(f * y[t][0], f * y[t][1]), batch_pack(f * y[t][2], f * y[t][3]));
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

static __global__ void __launch_bounds__(BATCH_NET_THREADS, 4)
    batch_net_solve(const GGML_CUDA_GRID_CONSTANT batch_delta_net_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    __shared__ __align__(128) char q[BATCH_HEAD_BYTES];
    __shared__ __align__(128) char k[BATCH_HEAD_BYTES];
    __shared__ __align__(16) float decay[BATCH_CHUNK];
    __shared__ __align__(16) float beta[BATCH_CHUNK];
    __shared__ __align__(16) float diagonal[BATCH_CHUNK / 16][16][16];

    const int head  = blockIdx.x;
    const int chunk = blockIdx.y;
    const int lane  = threadIdx.x % WARP_SIZE;
    const int warp  = threadIdx.x / WARP_SIZE;

    batch_solved & solved = *batch_solved_of(args, chunk, head);

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    batch_fetch<BATCH_HEAD_BYTES>(q, batch_head(args, chunk, head % args.key_heads));
    batch_fetch<BATCH_HEAD_BYTES>(k, batch_head(args, chunk, head % args.key_heads + args.key_heads));
    if (warp == 0) {
        float own[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int  t  = 2 * lane + i;
            const int  at = (blockIdx.z * args.chunks.tokens + args.chunks.first(chunk) + t) * args.value_heads + head;
            const bool exists = t < args.chunks.length(chunk);

            own[i]  = exists ? args.decay[at] : 0.0f;
            beta[t] = exists ? args.beta[at] : 0.0f;
        }
        const float upto    = warp_prefix_inclusive_sum(own[0] + own[1]);
        const float earlier = __shfl_up_sync(0xFFFFFFFF, upto, 1);

        decay[2 * lane]     = own[0] + (lane > 0 ? earlier : 0.0f);
        decay[2 * lane + 1] = upto;
    }
    batch_await_fetches();

    // a warp has 16 rows of K K' and of K Q'
    float alike[BATCH_CHUNK / 2] = {};
    float seen[BATCH_CHUNK / 2]  = {};
#pragma unroll
    for (int step = 0; step < BATCH_NET_HEAD / 16; ++step) {
        uint32_t a[4];
        batch_load<false>(a, k, 16 * warp + lane % 16, 2 * step + lane / 16);
        batch_step<true>(alike, a, k, step);
        batch_step<true>(seen, a, q, step);
    }

#pragma unroll
    for (int at = 0; at < BATCH_CHUNK / 2; at += 2) {
        const int    j      = 16 * warp + lane / 4 + at % 4 * 4;
        const int    i      = at / 4 * 8 + lane % 4 * 2;
        const int    offset = batch_input_offset(j, at / 4) + lane % 4 * 4;
        const float2 kept   = { i >= j ? expf(decay[i] - decay[j]) : 0.0f,
                              i + 1 >= j ? expf(decay[i + 1] - decay[j]) : 0.0f };

        *(uint32_t *) (solved.sees + offset) = batch_pack(seen[at] * kept.x, seen[at + 1] * kept.y);
        if (at / 8 == warp) {
            diagonal[warp][i % 16][j % 16]     = alike[at] * kept.x;
            diagonal[warp][i % 16 + 1][j % 16] = alike[at + 1] * kept.y;
        } else {
            *(uint32_t *) (solved.corrects + offset) = batch_pack(-alike[at] * kept.x, -alike[at + 1] * kept.y);
        }
    }
    __syncwarp();

    const int j = 16 * warp + lane % 16;
    if (lane >= 16) {
        solved.since_start[j] = expf(decay[j]);
        solved.until_end[j]   = expf(decay[BATCH_CHUNK - 1] - decay[j]);
        return;
    }

    // a thread has column j of T
    float x[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        float rest = i == lane ? 1.0f : 0.0f;
#pragma unroll
        for (int m = 0; m < i; ++m) {
            rest -= diagonal[warp][i][m] * x[m];
        }
        x[i] = beta[16 * warp + i] * rest;
    }
#pragma unroll
    for (int i = 0; i < 16; i += 8) {
        *(uint4 *) (solved.corrects + batch_input_offset(j, 2 * warp + i / 8)) =
            make_uint4(batch_pack(x[i], x[i + 1]), batch_pack(x[i + 2], x[i + 3]), batch_pack(x[i + 4], x[i + 5]),
                       batch_pack(x[i + 6], x[i + 7]));
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

// A CUDA block has half of a head's values.
static __global__ void __launch_bounds__(BATCH_NET_THREADS)
    batch_net_recur(const GGML_CUDA_GRID_CONSTANT batch_delta_net_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    extern __shared__ __align__(1024) char batch_shared[];

    batch_recur_stage * const stages = (batch_recur_stage *) batch_shared;

    const int head    = blockIdx.y;
    const int quarter = threadIdx.x % 4;
    const int value   = 64 * blockIdx.x + threadIdx.x / WARP_SIZE * 16 + threadIdx.x % WARP_SIZE / 4;  // and 8 more
    const int chunks  = args.chunks.count();

    // of this thread's pair of the state from at on
    const auto offset = [&](const int at) {
        return (size_t(blockIdx.z * args.value_heads + head) * BATCH_NET_HEAD + value + at % 4 * 4) * BATCH_NET_HEAD +
               at / 4 * 8 + 2 * quarter;
    };
    const auto fetch = [&](const int chunk) {
        batch_recur_stage & stage = stages[chunk % 2];
        batch_fetch<BATCH_HEAD_BYTES>(stage.q, batch_head(args, chunk, head % args.key_heads));
        batch_fetch<BATCH_HEAD_BYTES>(stage.k, batch_head(args, chunk, head % args.key_heads + args.key_heads));
        batch_fetch<sizeof(batch_solved)>(&stage.solved, batch_solved_of(args, chunk, head));
    };

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    fetch(0);

    float state[BATCH_NET_HEAD / 2];
#pragma unroll
    for (int at = 0; at < BATCH_NET_HEAD / 2; at += 2) {
        const float2 pair = *(const float2 *) (args.state + offset(at));
        state[at]         = pair.x;
        state[at + 1]     = pair.y;
    }

#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
        const batch_recur_stage & stage = stages[chunk % 2];

        const uint32_t * values = (const uint32_t *) batch_head(args, chunk, 2 * args.key_heads + head);

        uint32_t v[BATCH_CHUNK / 4];
#pragma unroll
        for (int i = 0; i < BATCH_CHUNK / 4; ++i) {
            v[i] = values[4 * (i / 2 * BATCH_NET_HEAD + value + i % 2 * 8) + quarter];
        }
        batch_await_fetches();
        if (chunk + 1 < chunks) {
            fetch(chunk + 1);
        }

        uint32_t a[4];
        float    error[BATCH_CHUNK / 2]  = {};
        float    result[BATCH_CHUNK / 2] = {};
        float    update[BATCH_CHUNK / 2] = {};
#pragma unroll
        for (int step = 0; step < BATCH_NET_HEAD / 16; ++step) {
            batch_operand_of(a, state, step);
            batch_step<true>(error, a, stage.k, step);
            batch_step<true>(result, a, stage.q, step);
        }
        batch_scale_tokens(error, stage.solved.since_start);
        batch_scale_tokens(result, stage.solved.since_start);
#pragma unroll
        for (int i = 0; i < BATCH_CHUNK / 4; ++i) {
            error[2 * i]     = __uint_as_float(v[i] << 16) - error[2 * i];
            error[2 * i + 1] = __uint_as_float(v[i] & 0xFFFF0000) - error[2 * i + 1];
        }
#pragma unroll
        for (int step = 0; step < BATCH_CHUNK / 16; ++step) {
            batch_operand_of(a, error, step);
            batch_step<false>(update, a, stage.solved.corrects, step, step, step + 1);
            batch_operand_of(a, update, step);
            batch_step<false>(error, a, stage.solved.corrects, step, step + 1);
            batch_step<false>(result, a, stage.solved.sees, step, step);
        }

        batch_scale_tokens(update, stage.solved.until_end);
        const float kept = stage.solved.since_start[BATCH_CHUNK - 1];
#pragma unroll
        for (int at = 0; at < BATCH_NET_HEAD / 2; ++at) {
            state[at] *= kept;
        }
#pragma unroll
        for (int step = 0; step < BATCH_CHUNK / 16; ++step) {
            batch_operand_of(a, update, step);
            batch_step<false>(state, a, stage.k, step);
        }

        const int     stride = args.value_heads * BATCH_NET_HEAD;
        const int     length = args.chunks.length(chunk) - 2 * quarter;
        float * const dst    = args.dst + head * BATCH_NET_HEAD + value +
                            size_t(blockIdx.z * args.chunks.tokens + args.chunks.first(chunk) + 2 * quarter) * stride;
#pragma unroll
        for (int at = 0; at < BATCH_CHUNK / 2; ++at) {
            const int token = at / 4 * 8 + at % 2;
            if (token < length) {
                (dst + token * stride)[at / 2 % 2 * 8] = result[at];
            }
        }

        const int later = chunks - 1 - chunk;
        if (later <= args.chunks.singles) {
#pragma unroll
            for (int at = 0; at < BATCH_NET_HEAD / 2; at += 2) {
                *(float2 *) (args.next_state + later * args.rollback_stride + offset(at)) =
                    make_float2(state[at], state[at + 1]);
            }
        }
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif  // AMPERE_MMA_AVAILABLE
}

static batch_chunks batch_chunks_of(const batch_net & net) {
    return { int(net.node->src[2]->ne[2]), ggml_get_op_params_i32(net.node, 0) - 1 };
}

const char * batch_delta_net::obstacle(const batch_net & net) {
    static const bool off = getenv("GGML_CUDA_BATCH_DELTA_NET") && atoi(getenv("GGML_CUDA_BATCH_DELTA_NET")) == 0;

    if (off) {
        return "GGML_CUDA_BATCH_DELTA_NET=0";
    }
    const batch_chunks chunks    = batch_chunks_of(net);
    const int64_t      sequences = net.node->src[2]->ne[3];

    // a chunk takes its time and memory however short it is
    const bool dense = sequences * chunks.count() <= 8 + 3 * sequences * chunks.tokens / (2 * BATCH_CHUNK);
    return dense ? nullptr : "its sequences were too short";
}

batch_delta_net::batch_delta_net(ggml_backend_cuda_context & ctx, batch_scratch & scratch, const batch_net & net) :
    net(net) {
    const ggml_tensor * x = net.joined->src[1];

    args.chunks          = batch_chunks_of(net);
    args.key_heads       = net.node->src[0]->ne[1];
    args.value_heads     = net.node->src[2]->ne[1];
    args.x               = (const float *) x->data;
    args.token_stride    = x->nb[0] / sizeof(float);
    args.sequence_stride = x->nb[2] / sizeof(float);
    args.window          = (const float *) net.joined->src[0]->data;
    args.taps            = (const float *) net.taps->data;
    args.joined          = (float *) net.joined->data;
    for (int i = 0; i < 2; ++i) {
        args.eps[i]   = ggml_get_op_params_f32(net.node->src[i]->src[0], 0);
        args.scale[i] = ggml_get_op_params_f32(net.node->src[i], 0) / (i == 0 ? sqrtf(BATCH_NET_HEAD) : 1.0f);
    }

    const dim3 blocks(2 * args.key_heads + args.value_heads, args.chunks.count(), x->ne[2]);

    args.heads = scratch.take<char>(held, size_t(BATCH_HEAD_BYTES) * blocks.x * blocks.y * blocks.z);
    ggml_cuda_launch_early<batch_net_convolve>(ctx, blocks, BATCH_CHUNK / BATCH_RUN * WARP_SIZE, 0, true, args);
}

void batch_delta_net::finish(ggml_backend_cuda_context & ctx, batch_scratch & scratch) {
    const ggml_tensor * state = net.node->src[5];

    const dim3 blocks(args.value_heads, args.chunks.count(), state->ne[3]);

    args.solved = (char *) scratch.take<batch_solved>(held, blocks.x * blocks.y * blocks.z);
    args.decay  = (const float *) net.node->src[3]->data;
    args.beta   = (const float *) net.node->src[4]->data;
    args.state  = (const float *) state->data;
    args.dst    = (float *) net.node->data;

    args.next_state      = net.cache ? (float *) net.cache->data : args.dst + ggml_nelements(net.node->src[2]);
    args.rollback_stride = net.cache ? net.cache->nb[2] / sizeof(float) : ggml_nelements(state);

    ggml_cuda_launch_early<batch_net_solve>(ctx, blocks, BATCH_NET_THREADS, 0, true, args);
    ggml_cuda_launch_early<batch_net_recur>(ctx, dim3(2, blocks.x, blocks.z), BATCH_NET_THREADS,
                                            2 * sizeof(batch_recur_stage), true, args);
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
