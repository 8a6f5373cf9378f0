#pragma once

#include "ggml-backend.h"

#include <algorithm>
#include <cstdint>

// the backends expect the attended length to be a multiple of this
constexpr uint32_t LLAMA_KV_PAD_BASE = 256;

// the step to which a cache pads its attended length - env: LLAMA_KV_PAD_MIN
uint32_t llama_kv_pad_step(bool is_free);

// whether the backend is told to skip the masked tail of a layer: always with a wide step, and by default wherever it can
bool llama_kv_pad_hints(uint32_t step, bool is_free);

struct llama_ubatch;

// the step for one ubatch: the default of a cache holds where each sequence has a single token, and in part for drafts
uint32_t llama_kv_pad_step_for(const llama_ubatch & ubatch, uint32_t step);

// whether the flash attention of a single token skips the masked tail of such a cache
bool llama_kv_pad_is_free(ggml_backend_dev_t dev, ggml_type type_k, ggml_type type_v, int64_t head_k, int64_t head_v);

// the smallest non-zero multiple of step that holds n, but no more than limit
// note: GGML_PAD is only correct for powers of two
inline uint32_t llama_kv_pad(uint32_t n, uint32_t step, uint32_t limit = UINT32_MAX) {
    const uint64_t n_steps = std::max<uint64_t>(1, ((uint64_t) n + step - 1)/step);

    return (uint32_t) std::min<uint64_t>(n_steps*step, limit);
}
