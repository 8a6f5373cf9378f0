#pragma once

#include "ggml-backend.h"

// Stands in for every kernel that was left out. The guard keeps any graph from reaching it.
extern "C" [[noreturn]] void ggml_cuda_lean_abort();

template <typename... Args> static void ggml_cuda_lean_missing(const Args &...) {
    ggml_cuda_lean_abort();
}

// Throws if the operation needs a kernel that was left out.
void ggml_cuda_lean_check(const ggml_tensor * op);

// llama.cpp asks about every weight as it loads a model, and about every node as it reserves its graphs.
// Answering "no" would move the work to the CPU in silence; an exception makes the load fail with the cause.
template <bool (*supports_op)(ggml_backend_dev_t, const ggml_tensor *)>
static bool ggml_cuda_lean_guard(ggml_backend_dev_t dev, const ggml_tensor * op) {
    if (!supports_op(dev, op)) {
        return false;
    }
    ggml_cuda_lean_check(op);
    return true;
}
