#pragma once

// Products of matrices with the vectors of a few tokens, in one launch that keeps the memory bus busy.
// This header describes a launch and needs no CUDA.

#include "ggml.h"

struct ggml_backend_cuda_context;

constexpr int MMV_STREAM_MAX_TOKENS  = 4;   // that one block multiplies together
constexpr int MMV_STREAM_MAX_APART   = 28;  // tokens that each have blocks of their own, as for experts
constexpr int MMV_STREAM_FEW_APART   = 16;  // the same on a card without bulk copies
constexpr int MMV_STREAM_MAX_JOBS    = 4;
constexpr int MMV_STREAM_MAX_USED    = 16;  // experts of a token
constexpr int MMV_STREAM_MAX_EXPERTS = 512;

constexpr bool mmv_is_half(const ggml_type type) {
    return type == GGML_TYPE_F16 || type == GGML_TYPE_BF16;
}

// The input of F16 and BF16 weights stays floats, which take too many registers for more.
constexpr int mmv_stream_max_tokens(const ggml_type type) {
    return mmv_is_half(type) ? 1 : MMV_STREAM_MAX_TOKENS;
}

// The vector that all the jobs of a launch multiply. Tokens are contiguous, and pointers are aligned to 16 bytes.
//
//   sum   = residual ? residual + rms_norm(x, pre_eps)*pre_gain : x
//   input = gain     ? rms_norm(sum, eps)*gain*scale            : sum
struct mmv_stream_input {
    const float * x;
    const float * gain;
    const float * residual;
    const float * pre_gain;
    float       * sum; // written if not null

    float eps;
    float pre_eps;
    float scale;

    int ncols;
    int ntokens;
};

// The experts of a token are those with the largest scores: the logits, or their sigmoids plus a bias.
// Of any other router, earlier launches leave the ids and the weights.
struct mmv_stream_routing {
    const float * logits;       // a row for each token
    const float * score_bias;   // optional, with sigmoid; it counts for the choice and not for the weights
    const float * expert_scale; // optional factor for each expert

    const int32_t * ids;     // in place of logits
    const float   * weights; // n_used for each token

    int   ids_stride; // between tokens
    int   n_experts;
    int   n_used;
    bool  sigmoid;   // the weights are sigmoids, and not a softmax
    bool  unnormed;  // the chosen weights are not divided by their sum, so a softmax is one of all the logits
    float least_sum; // with sigmoid, what they are divided by at least
    float scale;
};

enum mmv_stream_kind {
    MMV_STREAM_PLAIN,       // dst    = w[0]*input*sigmoid(gate) + add[0] + add[1]
    MMV_STREAM_GLU,         // dst    = glu(w[0]*input + add[0], w[1]*input + add[1])
    MMV_STREAM_EXPERTS_IN,  // dst[i] = the same for each chosen expert i, and add has a row for each expert
    MMV_STREAM_EXPERTS_OUT, // dst    = sum of weight[i]*(w[0][i]*input[i] + expert_bias[i]), + add[0] + add[1]
};

// A job that is MMV_STREAM_PLAIN or MMV_STREAM_EXPERTS_IN may be unary: glu(w[0]*input + add[0], add[1] or else 1).
// GGML_GLU_OP_REGLU then stands for the square of the ReLU.
struct mmv_stream_job {
    const char  * w[2];
    const float * w_scale[2]; // optional constant factor of a matrix, or one for each expert
    const float * add[2];
    const float * gate; // one value for each token
    const float * expert_bias;
    float       * dst;

    size_t expert_stride; // bytes of w
    int    add_stride[2]; // floats between tokens or experts
    int    nrows;
    float  scale = 1.0f;  // of w[0]

    ggml_type       type;
    mmv_stream_kind kind;
    ggml_glu_op     glu_op;
    bool            unary;
};

struct mmv_stream_args {
    mmv_stream_input   input;
    mmv_stream_routing routing;
    mmv_stream_job     jobs[MMV_STREAM_MAX_JOBS];
    int                n_jobs;

    bool leads; // the launch before this one is not a launch of this kernel that leads
};

// How the device copies weights, for the log. Null if it cannot run the kernel.
const char * ggml_cuda_mmv_stream_method(int device);

// Looks only at types and sizes. False unless the jobs are all quantized, or all F16 and BF16.
bool ggml_cuda_mmv_stream_supported(int device, const mmv_stream_args & args);

// With overlap, the weights and gains are read before earlier kernels have ended. So is the routing of
// MMV_STREAM_EXPERTS_OUT, which must follow a launch of MMV_STREAM_EXPERTS_IN with the same one.
void ggml_cuda_mmv_stream(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, bool overlap);
