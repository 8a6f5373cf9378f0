// The product kernels with cp.async and mma.sync, for every card from Ampere on.

#include "batch-args.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "batch-product.cuh"

const std::vector<batch_kernel> & batch_portable_kernels(const ggml_type type) {
    return batch_kernels<false, 8, 16, 32, 40, 48, 56, 64>(type);
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
