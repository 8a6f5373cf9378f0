#pragma once

// One token of Mamba-2 in one launch, from its projections to its gated norm, with the states in place.
// This header describes the launch and needs no CUDA.

#include "ggml.h"

struct ggml_backend_cuda_context;

constexpr int MAMBA_STEP_WINDOW    = 4;    // of the convolution
constexpr int MAMBA_STEP_MAX_STATE = 256;  // of a channel, and a multiple of 32

// A state is read from row *row of all, and written to next. The two may be the same.
struct mamba_step_state {
    const float *   all;
    const int32_t * row;
    float *         next;
    size_t          row_size;  // floats
};

struct mamba_step_args {
    const float * xbc;  // before the convolution
    const float * z;
    const float * dt;
    float *       dst;

    const float * conv_weights;
    const float * conv_bias;
    const float * dt_bias;  // these three have a value for each head
    const float * decay;
    const float * skip;
    const float * gain;  // optional: the channels of each group are normed

    mamba_step_state conv;
    mamba_step_state state;

    void * counts;  // a word for each group, zero before and after

    int   n_heads;
    int   head_size;
    int   n_groups;
    int   state_size;
    float eps;
};

// With overlap, the weights and the states are read before earlier kernels have ended.
void ggml_cuda_mamba_step(ggml_backend_cuda_context & ctx, const mamba_step_args & args, bool overlap);
