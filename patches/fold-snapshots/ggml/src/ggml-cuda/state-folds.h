#pragma once

// A verification leaves a state for each of its tokens, of which the next step reads one. Each follows from the one
// before by a small update. So the fused delta net writes only the oldest, the base, and the others stay folded:
//
//   slot 0   | tag, and the updates that lead to slots 2, 1 and 0 |     for each head, in the place of its state
//   slot 1   | left as it was                                     |
//   slot 2   | left as it was                                     |
//   slot 3   | the state after the first of four tokens           |
//
// Only the tag says that a head is folded, so the host keeps no record, and a graph can be replayed. Whatever writes
// slot 0 ends the fold. The next fused delta net applies the updates that it needs. All else finds the states unfolded:
// other nodes from the start of their graph on, the gather if it moves them, and the host as ggml-state-folds.h says.
//
// This header needs no CUDA.

#include "state-cells.h"

#include <vector>

constexpr int STATE_FOLD_HEAD        = 128;
constexpr int STATE_FOLD_MAX_UPDATES = 7;

// Plus the slot of the base. It is a signalling NaN, which no arithmetic gives.
constexpr uint32_t STATE_FOLD_TAG = 0x7FA5F010;

// Column c of the state becomes decay*column + deltas[c]*key.
struct alignas(16) state_update {
    float key[STATE_FOLD_HEAD];
    float deltas[STATE_FOLD_HEAD];
    float decay;
};

struct state_fold {
    uint32_t     tag;
    state_update updates[STATE_FOLD_MAX_UPDATES];  // by the slot that they lead to
};

// Where a cache that may be folded has its number of cells.
constexpr int STATE_FOLD_PARAM = GGML_MAX_OP_PARAMS / sizeof(int32_t) - 2;

inline bool state_may_fold(const ggml_tensor * t) {
    return t->op == GGML_OP_NONE && t->op_params[STATE_FOLD_PARAM] > 0;
}

inline state_cache state_cache_of(const ggml_tensor * cache) {
    const int n_cells = state_may_fold(cache) ? cache->op_params[STATE_FOLD_PARAM] : 0;
    const int n_older = n_cells > 0 ? cache->ne[1] / n_cells - 1 : 0;

    return { (float *) cache->data, size_t(cache->ne[0]), n_cells,
             n_older < STATE_FOLD_MAX_UPDATES ? n_older : STATE_FOLD_MAX_UPDATES };
}

// These start after all earlier work. One unfolds every cell, and the other those from which the gather would move.
void ggml_cuda_unfold_states(ggml_backend_cuda_context & ctx, const std::vector<state_cache> & caches);
void ggml_cuda_unfold_sources(ggml_backend_cuda_context & ctx, const state_gather_args & gather);

// See ggml-state-folds.h.
void ggml_backend_cuda_allow_folds(ggml_tensor * cache, int n_cells, int head_size);
void ggml_backend_cuda_unfold(ggml_tensor * const * caches, size_t n_caches, int first_row, int n_rows);
