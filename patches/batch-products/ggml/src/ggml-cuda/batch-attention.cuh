#pragma once

// The attention of a graph's prompt, on Hopper.

#include "batch-attention-args.cuh"
#include "batch-scratch.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include <deque>

class batch_attention {
  public:
    batch_attention(ggml_backend_cuda_context & ctx, batch_scratch & scratch) : ctx(ctx), scratch(scratch) {}

    static bool has_many_tokens(const ggml_tensor * node);

    // Why such a node is left to upstream, or null.
    const char * obstacle(const ggml_tensor * node) const;

    void run(const ggml_tensor * node);

  private:
    struct scan {
        const ggml_tensor *   of;
        batch_mask            mask;
        batch_scratch::holder held;
    };

    // Layers share their masks, so each is scanned once.
    const batch_mask & scanned(const ggml_tensor * node);

    ggml_backend_cuda_context & ctx;
    batch_scratch &             scratch;
    std::deque<scan>            scans;
};

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
