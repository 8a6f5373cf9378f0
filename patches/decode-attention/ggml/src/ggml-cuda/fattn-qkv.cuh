#pragma once

#include "common.cuh"
#include "fattn-decode.h"

// A warp works on one head of D values. Lane l holds the values l, l + 32, ...

// cosine and sine for one pair of a head
static __device__ __forceinline__ float2 fattn_rope_angle(const fattn_rope & rope, const int pair, const int token, const int n_tokens) {
    int axis = 0;
    if (rope.mode & GGML_ROPE_TYPE_MROPE) {
        const int * n      = rope.sections;
        const int   sector = pair % (n[0] + n[1] + n[2] + n[3]);
        if (rope.mode == GGML_ROPE_TYPE_IMROPE) {
            axis = sector % 3;
            axis = sector < 3*(axis == 0 ? n[0] : axis == 1 ? n[1] : n[2]) ? axis : 3;
        } else {
            axis = (sector >= n[0]) + (sector >= n[0] + n[1]) + (sector >= n[0] + n[1] + n[2]);
        }
    }

    const float plain = __ldcg(rope.pos + axis*n_tokens + token)*powf(rope.theta_scale, float(pair)) /
        (rope.freq_factors ? rope.freq_factors[pair] : 1.0f);

    float theta = rope.freq_scale*plain;
    if (rope.ext_factor != 0.0f) {
        const float ramp = 1.0f - __saturatef((pair - rope.corr_dims[0]) / fmaxf(0.001f, rope.corr_dims[1] - rope.corr_dims[0]));
        const float mix  = ramp*rope.ext_factor;
        theta = theta*(1.0f - mix) + plain*mix;
    }
    return make_float2(cosf(theta)*rope.magnitude, sinf(theta)*rope.magnitude);
}

// The factor of a head's norm, or 1.
template <int D>
static __device__ __forceinline__ float fattn_head_factor(const float (&v)[D/WARP_SIZE], const float eps) {
    float sum = 0.0f;
#pragma unroll
    for (int j = 0; j < D/WARP_SIZE; ++j) {
        sum += v[j]*v[j];
    }
    sum = warp_reduce_sum(sum);
    return eps < 0.0f ? 1.0f : rsqrtf(sum/D + eps);
}

// The value that value i of a head is rotated with, or i if it is not, and the number of their pair.
struct fattn_partner {
    int index;
    int pair;
};

static __device__ __forceinline__ fattn_partner fattn_rope_partner(const fattn_rope & rope, const int i) {
    const int n_pairs = rope.n_dims/2;

    if (i >= rope.n_dims) {
        return {i, 0};
    }
    if (rope.mode == GGML_ROPE_TYPE_NORMAL) {
        return {i ^ 1, i/2};
    }
    return i < n_pairs ? fattn_partner{i + n_pairs, i} : fattn_partner{i - n_pairs, i - n_pairs};
}

// Up to the factor of its norm, value d of a finished head is the sum of x[d] and x[partner] times these.
static __device__ __forceinline__ float2 fattn_head_mix(
        const fattn_heads & heads, const float scale, const int d, const int partner, const float2 angle) {
    const float own   = heads.gain ? scale*heads.gain[d]       : scale;
    const float other = heads.gain ? scale*heads.gain[partner] : scale;

    return heads.rotate ? make_float2(own*angle.x, other*(partner < d ? angle.y : -angle.y)) : make_float2(own, 0.0f);
}
