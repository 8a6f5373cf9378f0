#pragma once

// A backend may keep the snapshots in a cache of delta nets' states in a shorter form, which is called folded. The
// cache has a row for each cell, and then the same again for each snapshot.
//
// Graphs always see the rows as if they had been written in full. Outside a graph, the cache's owner must unfold a row
// before reading it, and may write only whole rows of the first slot, after which that cell has no snapshots.

#include "ggml-backend.h"

// The backend function "ggml_backend_allow_folds": the owner promises all that. Each head has head_size^2 floats.
typedef void (*ggml_backend_allow_folds_t)(struct ggml_tensor * cache, int n_cells, int head_size);

// The backend function "ggml_backend_unfold": returns when these rows of each cache hold their states. No graph that
// writes them may be running. It passes over tensors that cannot be folded.
typedef void (*ggml_backend_unfold_t)(struct ggml_tensor * const * caches, size_t n_caches, int first_row, int n_rows);
