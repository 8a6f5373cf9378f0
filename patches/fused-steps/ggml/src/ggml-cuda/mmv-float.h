#pragma once

// Products of small F32, F16 and BF16 matrices, such as a router. Their input is not quantized, since rounding would
// change its choice. The input has no residual, and every job is MMV_STREAM_PLAIN.

#include "mmv-stream.h"

bool ggml_cuda_mmv_float_supported(const mmv_stream_args & args);

void ggml_cuda_mmv_float(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, bool overlap);
