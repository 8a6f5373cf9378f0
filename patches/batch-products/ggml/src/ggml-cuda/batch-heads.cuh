#pragma once

// The norm and the rotation of a prompt's Q or K, in one launch that reads them as their product leaves them.

#include "batch-args.cuh"
#include "batch-match.h"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

// x has a vector for each token.
void batch_launch_heads(ggml_backend_cuda_context & ctx, const batch_heads & heads, const batch_operand & x);

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
