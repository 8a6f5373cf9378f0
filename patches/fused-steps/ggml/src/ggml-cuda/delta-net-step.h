#pragma once

// One token of a gated delta net in one launch, from its projections to its gated norm, with the states in place.
// This header describes the launch and needs no CUDA.

#include "ggml.h"

struct ggml_backend_cuda_context;

constexpr int DELTA_NET_STEP_HEAD   = 128;
constexpr int DELTA_NET_STEP_WINDOW = 4; // of the convolution

// A state is read from row *row of all, and written to next. The two may be the same.
struct delta_net_step_state {
    const float   * all;
    const int32_t * row;
    float         * next;
    size_t          row_size; // floats
};

struct delta_net_step_args {
    const float * qkv; // before the convolution
    const float * z;
    const float * alpha;
    const float * beta;
    float       * dst;

    const float * conv_weights;
    const float * alpha_bias;
    const float * alpha_factor;
    const float * gain;

    delta_net_step_state conv;
    delta_net_step_state state;

    void * counts; // of delta_net_step_counts_size bytes, zero before and after

    int   n_heads_k;
    int   n_heads_v;
    float qk_eps[2];
    float qk_scale[2];
    float eps;
};

constexpr size_t delta_net_step_counts_size(const int n_heads_k) {
    return n_heads_k*2*DELTA_NET_STEP_HEAD/32*sizeof(uint32_t);
}

// With overlap, the weights and the states are read before earlier kernels have ended.
void ggml_cuda_delta_net_step(ggml_backend_cuda_context & ctx, const delta_net_step_args & args, bool overlap);
