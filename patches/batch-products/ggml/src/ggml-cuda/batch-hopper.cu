// The product kernels with bulk copies and wgmma. CMakeLists.txt compiles this file for sm_90a too.

#include "batch-args.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "batch-product.cuh"

// Never launched. Its limit tells the host which code the driver has loaded.
static __global__ void __launch_bounds__(BATCH_HOPPER_CODE ? 2 * WARP_SIZE : WARP_SIZE) batch_hopper_probe() {}

bool batch_hopper_available() {
    cudaFuncAttributes attributes;
    CUDA_CHECK(cudaFuncGetAttributes(&attributes, batch_hopper_probe));
    return attributes.maxThreadsPerBlock == 2 * WARP_SIZE;
}

const std::vector<batch_kernel> & batch_hopper_kernels(const ggml_type type) {
    return batch_kernels<true, 8, 16, 24, 32, 40, 48, 56, 64, 96, 128>(type);
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
