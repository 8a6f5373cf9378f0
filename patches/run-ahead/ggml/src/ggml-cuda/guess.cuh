#include "common.cuh"
#include "ggml-guess.h"

// see ggml_backend_guess_t
void ggml_backend_cuda_guess(ggml_backend_t backend, const ggml_tensor * logits, const ggml_guess_params * params,
        const ggml_tensor * table, int32_t * ids, ggml_tensor * embd);

// see ggml_backend_copy_t
void ggml_backend_cuda_copy(ggml_backend_t backend, const ggml_copy * copies, size_t n);
