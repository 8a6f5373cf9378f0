#pragma once

// Attention for a few tokens of each sequence, which reads the cache once for all of them.

#include "fattn-decode-common.cuh"

constexpr int FATTN_DRAFT_MAX_TOKENS = 8;  // of a sequence
constexpr int FATTN_DRAFT_MAX_HEAD   = 256;

// Must follow the scan of the mask.
void ggml_cuda_fattn_draft(ggml_backend_cuda_context & ctx, const fattn_decode_args & args, int head_size);
