#pragma once

// A few tokens of each of many sequences through a gated delta net in one launch, from its projections to its gated
// norm, with the states in place. This header describes the launch and needs no CUDA.

#include "state-cells.h"

constexpr int DELTA_NET_STEP_HEAD   = 128;
constexpr int DELTA_NET_STEP_WINDOW = 4; // of the convolution

// Value i of a token is at i/run*run_stride + i%run. The tokens are numbered consecutively, sequence by sequence.
struct delta_net_step_input {
    const float * values;

    int run;
    int run_stride;
    int token_stride;
};

struct delta_net_step_args {
    delta_net_step_input qkv; // before the convolution
    delta_net_step_input z;
    delta_net_step_input alpha;
    delta_net_step_input beta;

    float * dst;

    const float * conv_weights;
    const float * alpha_bias;
    const float * alpha_factor;
    const float * gain;

    state_cells cells;
    state_cache windows;
    state_cache states;

    void * counts; // of delta_net_step_counts_size bytes, zero before and after

    int   n_tokens;  // of a sequence
    int   n_slots;   // the states after that many of its last tokens are kept
    int   n_heads_k;
    int   n_heads_v;
    int   n_sharers; // of a key head
    int   repeat;    // value head h has key head h/repeat % n_heads_k
    bool  sigmoid;   // of z, and not SiLU
    float qk_eps[2];
    float qk_scale[2];
    float eps;
};

constexpr size_t delta_net_step_counts_size(const int n_heads_k, const int n_seqs) {
    return n_seqs*n_heads_k*2*DELTA_NET_STEP_HEAD/32*sizeof(uint32_t);
}

// With overlap, the weights and the states are read before earlier kernels have ended.
void ggml_cuda_delta_net_step(ggml_backend_cuda_context & ctx, const delta_net_step_args & args, bool overlap);
