#pragma once

#include <cstdint>

// the highest of n logits, where n is a multiple of COMMON_LANES; NaN is never the highest
constexpr int32_t COMMON_LANES = 16;
float common_logits_max(const float * logits, int32_t n);

// Samples with top-p, min-p and a positive temperature, in that order, in a few passes and without sorting.
// Returns -1 unless the highest logit is finite. See ggml-sample.h.
int32_t common_race(const float * logits, int32_t n_vocab, float top_p, float min_p, float temp, uint64_t seed);
