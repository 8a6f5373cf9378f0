#pragma once

#include "common.cuh"
#include "mmv-stream.h"

#ifdef AMPERE_MMA_AVAILABLE

struct mmv_stream_choice {
    int   expert[MMV_STREAM_MAX_USED];
    float weight[MMV_STREAM_MAX_USED];
};

// One warp chooses the experts, N to a thread. Of equal logits the first wins.
template <int N, bool general>
static __device__ __forceinline__ void mmv_stream_route_n(const mmv_stream_routing & routing, const float * logits, mmv_stream_choice & choice, const bool weigh) {
    const int lane = threadIdx.x % WARP_SIZE;

    // integers in the order of the logits, and the same function turns them back
    const auto flip = [](const int bits) { return bits < 0 ? bits ^ INT_MAX : bits; };

    int keys[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
        const int i = lane + j*WARP_SIZE;
        keys[j] = i < routing.n_experts ? __float_as_int(__ldcg(logits + i)) : 0;
    }

    const auto sigmoid = [](const float logit) { return 1.0f/(1.0f + expf(-logit)); };

    // without a bias the sigmoids have the order of the logits
    if (general && routing.score_bias) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
            keys[j] = __float_as_int(sigmoid(__int_as_float(keys[j])) + routing.score_bias[min(lane + j*WARP_SIZE, routing.n_experts - 1)]);
        }
    }
#pragma unroll
    for (int j = 0; j < N; ++j) {
        keys[j] = lane + j*WARP_SIZE < routing.n_experts ? max(flip(keys[j]), INT_MIN + 1) : INT_MIN;
    }

    int   expert = 0;
    float logit  = -INFINITY;
    for (int k = 0; k < routing.n_used; ++k) {
        int best = keys[0];
        int at   = 0;
#pragma unroll
        for (int j = 1; j < N; ++j) {
            at   = keys[j] > best ? j : at;
            best = max(best, keys[j]);
        }

        const int top    = __reduce_max_sync(0xFFFFFFFF, best);
        const int winner = __reduce_min_sync(0xFFFFFFFF, best == top ? lane + at*WARP_SIZE : INT_MAX);
#pragma unroll
        for (int j = 0; j < N; ++j) {
            keys[j] = lane + j*WARP_SIZE == winner ? INT_MIN : keys[j];
        }
        if (lane == k) {
            expert = winner;
            logit  = __int_as_float(flip(top));
        }
    }
    if (lane < routing.n_used) {
        choice.expert[lane] = expert;
    }
    if (!weigh) {
        return;
    }

    float weight;
    float sum;
    if (general && routing.sigmoid) {
        weight = lane < routing.n_used ? sigmoid(__ldcg(logits + expert)) : 0.0f;
        sum    = routing.unnormed ? 1.0f : fmaxf(warp_reduce_sum(weight), routing.least_sum);
    } else {
        const float top = __shfl_sync(0xFFFFFFFF, logit, 0);

        weight = expf(logit - top);
        sum    = weight;
#pragma unroll
        for (int j = 0; j < N; ++j) {
            sum += routing.unnormed && keys[j] != INT_MIN ? expf(__int_as_float(flip(keys[j])) - top) : 0.0f;
        }
        sum = warp_reduce_sum(sum);
    }

    if (lane < routing.n_used) {
        choice.weight[lane] = weight/sum*routing.scale*(routing.expert_scale ? routing.expert_scale[expert] : 1.0f);
    }
}

template <bool general>
static __device__ __forceinline__ void mmv_stream_route(const mmv_stream_routing & routing, const int token, mmv_stream_choice & choice, const bool weigh) {
    const float * logits = routing.logits + token*routing.n_experts;

    if (general && routing.ids) {
        if (const int lane = threadIdx.x % WARP_SIZE; lane < routing.n_used) {
            const int expert = __ldcg(routing.ids + token*routing.ids_stride + lane);

            choice.expert[lane] = expert;
            if (weigh) {
                choice.weight[lane] = __ldcg(routing.weights + token*routing.n_used + lane)*(routing.expert_scale ? routing.expert_scale[expert] : 1.0f);
            }
        }
    } else if (routing.n_experts <= 4*WARP_SIZE) {
        mmv_stream_route_n<4, general>(routing, logits, choice, weigh);
    } else if (routing.n_experts <= 8*WARP_SIZE) {
        mmv_stream_route_n<8, general>(routing, logits, choice, weigh);
    } else {
        mmv_stream_route_n<MMV_STREAM_MAX_EXPERTS/WARP_SIZE, general>(routing, logits, choice, weigh);
    }
}

#endif // AMPERE_MMA_AVAILABLE
