#pragma once

// A prompt's gated delta net, from the input of its convolution to its result, in chunks of 64 tokens:
//
//   convolve   for each head and token: the convolution, SiLU, and the norms of q and k
//   solve      for each head and chunk: how its tokens correct and see each other, which needs no state
//   recur      for each head, chunk after chunk: five products, with the state in registers as floats
//
// The operands of the products are bfloat16, as those of the weights are.

#include "batch-args.cuh"
#include "batch-match.h"
#include "batch-scratch.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

// Each of the last tokens whose state is kept for a rollback is a chunk of its own.
struct batch_chunks {
    static constexpr int most = 64;

    int tokens;  // of a sequence
    int singles;

    __host__ __device__ int whole() const { return (tokens - singles + most - 1) / most; }

    __host__ __device__ int count() const { return whole() + singles; }

    __device__ int first(const int chunk) const { return chunk < whole() ? most * chunk : tokens - count() + chunk; }

    __device__ int length(const int chunk) const {
        return chunk < whole() ? min(most, tokens - singles - most * chunk) : 1;
    }
};

struct batch_delta_net_args {
    batch_chunks chunks;
    int          key_heads;
    int          value_heads;

    const float * x;  // the channels of q, k and v
    size_t        token_stride;
    size_t        sequence_stride;
    const float * window;  // [sequence][channel][3]: the tokens before
    const float * taps;    // [channel][4]
    float *       joined;  // [sequence][channel][3 + tokens], of which only the next windows are written
    float         eps[2];  // of q and k
    float         scale[2];

    char * heads;   // [sequence][chunk][head of q, k or v]
    char * solved;  // [sequence][chunk][head of v]

    const float * decay;  // [sequence][token][head], as logarithms
    const float * beta;
    const float * state;  // [sequence][head][value][key]
    float *       dst;    // [sequence][token][head][value]
    float *       next_state;
    size_t        rollback_stride;  // from there to the state of a token earlier
};

class batch_delta_net {
  public:
    // Why a matched net is left to upstream, or null.
    static const char * obstacle(const batch_net & net);

    // Launches the convolution.
    batch_delta_net(ggml_backend_cuda_context & ctx, batch_scratch & scratch, const batch_net & net);

    // Launches the rest, once the graph has reached the recurrence.
    void finish(ggml_backend_cuda_context & ctx, batch_scratch & scratch);

    const batch_net net;

  private:
    batch_delta_net_args  args = {};
    batch_scratch::holder held;
};

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
