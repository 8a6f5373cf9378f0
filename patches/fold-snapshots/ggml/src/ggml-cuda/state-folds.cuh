#pragma once

#include "common.cuh"
#include "state-folds.h"

// The one place where a state is updated. Left to itself, the compiler may round either product, and differently in
// each kernel.
static __device__ __forceinline__ float4 state_updated(const float4 v, const float decay, const float delta,
                                                       const float4 k) {
    return make_float4(__fmaf_rn(decay, v.x, __fmul_rn(delta, k.x)), __fmaf_rn(delta, k.y, __fmul_rn(decay, v.y)),
                       __fmaf_rn(decay, v.z, __fmul_rn(delta, k.z)), __fmaf_rn(delta, k.w, __fmul_rn(decay, v.w)));
}

static __device__ __forceinline__ float * state_of_head(const state_cache & cache, const int row, const int head) {
    return cache.rows + row * cache.row_size + head * STATE_FOLD_HEAD * STATE_FOLD_HEAD;
}

// The slot of the base, or 0 if this is no tag. A restored state may hold any bits.
static __device__ __forceinline__ int state_fold_base(const state_cache & cache, const uint32_t tag) {
    return tag - STATE_FOLD_TAG <= uint32_t(cache.max_updates) ? tag - STATE_FOLD_TAG : 0;
}

// The bytes of a state_fold that this cache may use.
static __host__ __device__ __forceinline__ int state_fold_size(const state_cache & cache) {
    return offsetof(state_fold, updates) + cache.max_updates * sizeof(state_update);
}

// All THREADS of a block bring a head's fold to shared memory, if it has one or not. Returns the slot of its base.
template <int THREADS>
static __device__ __forceinline__ int state_fold_fetch(state_fold & fold, const state_cache & cache, const int cell,
                                                       const int head) {
    const uint4 * from = (const uint4 *) state_of_head(cache, cell, head);

#pragma unroll
    for (int first = 0; first < int(sizeof(state_fold) / sizeof(uint4)); first += THREADS) {
        const int i = first + threadIdx.x;

        if (i * int(sizeof(uint4)) < state_fold_size(cache)) {
            ((uint4 *) &fold)[i] = __ldcg(from + i);
        }
    }
    __syncthreads();
    return state_fold_base(cache, fold.tag);
}
