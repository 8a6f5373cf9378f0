#include "delta-net-step.h"

#include "common.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "early-launch.cuh"
#include "unary.cuh"

// A block has one value head, whose state it takes into registers before the token's projections exist. Its four runs
// of 128 threads bring Q, K, V and the gate. Then 8 threads work on each column of the state.
__launch_bounds__(4*DELTA_NET_STEP_HEAD, 2)
static __global__ void delta_net_step(const GGML_CUDA_GRID_CONSTANT delta_net_step_args a) {
#ifdef AMPERE_MMA_AVAILABLE
    constexpr int S      = DELTA_NET_STEP_HEAD;
    constexpr int GROUP  = 8;
    constexpr int PASSES = S/(4*S/GROUP);
    constexpr int N      = S/GROUP/4;

    __shared__ __align__(16) float vectors[4][S]; // Q, K, V, the result
    __shared__ __align__(16) float squares[2][S/WARP_SIZE];

    ggml_cuda_pdl_lc();

    const int head   = blockIdx.x;
    const int head_k = head % a.n_heads_k;
    const int which  = threadIdx.x / S;
    const int i      = threadIdx.x % S;

    const int channel = (which*a.n_heads_k + (which < 2 ? head_k : head))*S + i;

    const auto at = [&](const int pass, const int j) {
        return (head*S + pass*S/PASSES + threadIdx.x/GROUP)*(S/4) + j*GROUP + threadIdx.x % GROUP;
    };

    float4 s[PASSES][N];
    {
        const float4 * state = (const float4 *) (a.state.all + __ldcg(a.state.row)*a.state.row_size);
#pragma unroll
        for (int p = 0; p < PASSES*N; ++p) {
            s[p/N][p%N] = __ldcg(state + at(p/N, p%N));
        }
    }

    float past[2] = {};
    float sum     = 0.0f;
    float weight;
    if (which < 3) {
        const float * window = a.conv.all + __ldcg(a.conv.row)*a.conv.row_size + 3*channel;
        const float4  w      = ((const float4 *) a.conv_weights)[channel];

        past[0] = __ldcg(window + 1);
        past[1] = __ldcg(window + 2);
        sum     = __ldcg(window)*w.x + past[0]*w.y + past[1]*w.z;
        weight  = w.w;
    } else {
        weight = a.gain[i];
    }
    const float alpha_bias   = a.alpha_bias[head];
    const float alpha_factor = a.alpha_factor[head];

    ggml_cuda_pdl_sync();

    const float x     = __ldcg(which < 3 ? a.qkv + channel : a.z + head*S + i);
    const float alpha = __ldcg(a.alpha + head) + alpha_bias;
    const float beta  = 1.0f/(1.0f + expf(-__ldcg(a.beta + head)));
    const float decay = expf(alpha_factor*(alpha > 20.0f ? alpha : logf(1.0f + expf(alpha))));

    // Several blocks read the window of a key head, and the last to have done so moves it on.
    uint32_t earlier = 0;
    if (which < 3) {
        const float y = ggml_cuda_op_silu_single(sum + x*weight);

        vectors[which][i] = y;
        if (which < 2) {
            const float total = warp_reduce_sum(y*y);
            if (i % WARP_SIZE == 0) {
                squares[which][i/WARP_SIZE] = total;
            }
        }
    }
    __syncthreads();

    const uint32_t n_others = a.n_heads_v/a.n_heads_k - 1;
    if (which < 2 && i % WARP_SIZE == 0) {
        earlier = atomicInc((uint32_t *) a.counts + channel/WARP_SIZE, n_others);
    }

    const auto dot = [](const float4 u, const float4 v) { return u.x*v.x + u.y*v.y + u.z*v.z + u.w*v.w; };
    const auto get = [&](const int vector, const int j) { return ((const float4 *) vectors[vector])[j*GROUP + threadIdx.x % GROUP]; };

    const auto factor_of = [&](const int vector) {
        const float4 v = *(const float4 *) squares[vector];
        return a.qk_scale[vector]*rsqrtf((v.x + v.y + v.z + v.w)/S + a.qk_eps[vector]);
    };
    const float q_factor = factor_of(0)*rsqrtf(S);
    const float k_factor = factor_of(1);

#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        const int col = pass*S/PASSES + threadIdx.x/GROUP;

        float recalled = 0.0f;
#pragma unroll
        for (int j = 0; j < N; ++j) {
            recalled += dot(s[pass][j], get(1, j));
        }
        const float delta = k_factor*beta*(vectors[2][col] - decay*k_factor*warp_reduce_sum<GROUP>(recalled));

        float result = 0.0f;
#pragma unroll
        for (int j = 0; j < N; ++j) {
            const float4 k    = get(1, j);
            const float4 old  = s[pass][j];
            const float4 next = make_float4(decay*old.x + delta*k.x, decay*old.y + delta*k.y, decay*old.z + delta*k.z, decay*old.w + delta*k.w);

            ((float4 *) a.state.next)[at(pass, j)] = next;
            result += dot(next, get(0, j));
        }
        result = warp_reduce_sum<GROUP>(result);
        if (threadIdx.x % GROUP == 0) {
            vectors[3][col] = result*q_factor;
        }
    }
    __syncthreads();

    if (which == 3) {
        const float4 v = ((const float4 *) vectors[3])[i % WARP_SIZE];

        a.dst[head*S + i] = vectors[3][i]*rsqrtf(warp_reduce_sum(dot(v, v))/S + a.eps)*weight*ggml_cuda_op_silu_single(x);
    } else if (which == 2 || __shfl_sync(0xFFFFFFFF, earlier, 0) == n_others) {
        a.conv.next[3*channel + 0] = past[0];
        a.conv.next[3*channel + 1] = past[1];
        a.conv.next[3*channel + 2] = x;
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

void ggml_cuda_delta_net_step(ggml_backend_cuda_context & ctx, const delta_net_step_args & args, const bool overlap) {
    ggml_cuda_launch_early<delta_net_step>(ctx, args.n_heads_v, 4*DELTA_NET_STEP_HEAD, 0, overlap, args);
}

#else

void ggml_cuda_delta_net_step(ggml_backend_cuda_context &, const delta_net_step_args &, bool) {
    GGML_ABORT("not supported");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
