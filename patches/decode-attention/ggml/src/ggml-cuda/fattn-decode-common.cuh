#pragma once

// What the kernels for single tokens and for drafts have in common: their operands, and how a result is finished.

#include "fattn-decode-staged.cuh"
#include "fattn-decode.h"

// The scan is the tiles [x, y) of each token, then a count of finished parts for each token and group.
struct fattn_decode_scan_args {
    const char * mask;
    int2 *       tiles;
    int *        counts;

    int64_t nb31;
    int64_t nb33;
    int     n_masks;
    int     n_queries;  // tokens of a sequence
    int     n_kv;
    int     n_groups;
};

static __device__ __forceinline__ const half * fattn_decode_mask(const fattn_decode_scan_args & a, const int token) {
    return (const half *) (a.mask + (token / a.n_queries % a.n_masks) * a.nb33 + (token % a.n_queries) * a.nb31);
}

struct fattn_decode_args {
    fattn_decode_scan_args scan;
    fattn_qkv              qkv;

    const char *  Q;  // null: from qkv
    const char *  K;
    const char *  V;
    const int *   rows;
    const float * sinks;
    const float * gate;
    float *       dst;
    float *       parts;       // for each share, the unnormalized results of its heads
    float2 *      parts_meta;  // and their maxima and sums

    float scale;
    float logit_softcap;
    float parts_factor;  // more than sqrt(parts_factor*tiles) parts take longer to combine than they save

    int  n_tokens;
    int  n_head;
    int  gqa_ratio;
    int  n_slots;     // blocks for a group, to be divided by length
    int  n_places;    // blocks that run at once
    int  n_resident;  // of them, for each group
    int  token_cost;  // in tiles
    int  v_offset;    // bytes of a run of V
    int  gate_head_stride;
    int  gate_token_stride;
    bool scanned;
    bool settled;
    bool hadamard;
    bool prefetches;

    fattn_decode_format format_k;
    fattn_decode_format format_v;

    int64_t nb01, nb02, nb03, nb11, nb12, nb13, nb21, nb22, nb23;
};

static __device__ __forceinline__ float4 fattn_decode_gates(const float * gate, const int i) {
    return gate ? make_float4(__ldcg(gate + i), __ldcg(gate + i + 1), __ldcg(gate + i + 2), __ldcg(gate + i + 3)) :
                  make_float4(INFINITY, INFINITY, INFINITY, INFINITY);
}

// The transform of the 64 values that half a warp holds.
static __device__ __forceinline__ float4 fattn_decode_hadamard(const float4 x) {
    const float4 y = make_float4(x.x + x.y, x.x - x.y, x.z + x.w, x.z - x.w);

    float v[4] = { y.x + y.z, y.y + y.w, y.x - y.z, y.y - y.w };
#pragma unroll
    for (int bit = 1; bit < 16; bit *= 2) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            v[j] = __shfl_xor_sync(0xFFFFu << (threadIdx.x & 16), v[j], bit) + (threadIdx.x & bit ? -v[j] : v[j]);
        }
    }
    return make_float4(v[0] / 8.0f, v[1] / 8.0f, v[2] / 8.0f, v[3] / 8.0f);
}

static __device__ __forceinline__ float4 fattn_decode_finish(float4 sum, const float total, const bool hadamard,
                                                             const float4 gates) {
    if (hadamard) {
        sum = fattn_decode_hadamard(sum);
    }
    const auto one = [&](const float value, const float gate) {
        return total > 0.0f ? value / total / (1.0f + expf(-gate)) : 0.0f;
    };

    return make_float4(one(sum.x, gates.x), one(sum.y, gates.y), one(sum.z, gates.z), one(sum.w, gates.w));
}
