#pragma once

// A run of norms and sums over the rows of a few tokens, in one launch. This header describes it and needs no CUDA.

#include "ggml.h"

struct ggml_backend_cuda_context;

constexpr int NORM_CHAIN_LINKS    = 2;
constexpr int NORM_CHAIN_MAX_COLS = 8192;

// x = rms_norm(x)*gain + addend, where the addend is normed too if it has a gain
struct norm_chain_link {
    const float * gain;
    const float * addend;      // optional
    const float * addend_gain; // optional

    float eps;
    float addend_eps;
};

struct norm_chain_args {
    const float * x;
    const float * factor; // optional: one value, applied last
    float       * dst;

    norm_chain_link links[NORM_CHAIN_LINKS]; // those that are not used have no gain

    int ncols;
    int nrows;
};

// With overlap, the gains and the factor are read before earlier kernels have ended.
void ggml_cuda_norm_chain(ggml_backend_cuda_context & ctx, const norm_chain_args & args, bool overlap);
