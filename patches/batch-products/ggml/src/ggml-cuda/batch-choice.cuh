#pragma once

// Which products take these kernels on a device, and in what shape.

#include "batch-args.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

class batch_choice {
  public:
    // For the current device.
    static const batch_choice & of(int device);

    const char * obstacle = nullptr;  // why none does

    bool hopper  = false;  // whether its kernels are used
    int  workers = 0;

    // Whether a node is a product of so many tokens that it might.
    static bool has_many_tokens(const ggml_tensor * node);

    bool takes(const ggml_tensor * node) const;

    // Whether it is a product of floats that is too small for upstream's kernels to be fast.
    bool takes_floats(const ggml_tensor * node) const;

    // Whether a launch of so many tiles adds its parts itself.
    bool completes(const ggml_tensor * node, int tiles, bool gated) const;

    // All the products that read one input get the same number of places.
    const batch_kernel & kernel(const ggml_tensor * node) const;

    // The most groups of places that the input may need, and its bytes.
    int    groups(const ggml_tensor * node) const;
    size_t input_size(const ggml_tensor * node) const;

  private:
    explicit batch_choice(int device);

    const std::vector<batch_kernel> & kernels(ggml_type type) const;

    // Whether they are expected to be faster than upstream's for so many tokens.
    bool wins(const ggml_tensor * node) const;

    // Whether they would take the node if its type and shape fit.
    bool wants(const ggml_tensor * node) const;

    bool forced = false;
};

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
