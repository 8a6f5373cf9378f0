#pragma once

// The small F32 matrices that choose experts, times the vector of one token. The input is not quantized, since
// rounding would change the choice. The jobs are MMV_STREAM_PLAIN, and the input has no residual.

#include "mmv-stream.h"

bool ggml_cuda_mmv_float_supported(const mmv_stream_args & args);

void ggml_cuda_mmv_float(ggml_backend_cuda_context & ctx, const mmv_stream_args & args, bool overlap);
