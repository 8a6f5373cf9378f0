#pragma once

// Products of F32, F16 and BF16 matrices, whose input is not quantized: rounding would change a router's choice, and
// whoever keeps weights in 16 bits wants their precision. The input has no residual, and no job has experts.

#include "mmv-stream.h"

bool ggml_cuda_mmv_float_supported(const mmv_stream_args & args);

void ggml_cuda_mmv_float(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, bool overlap);
