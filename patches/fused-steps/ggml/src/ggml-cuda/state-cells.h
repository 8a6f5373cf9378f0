#pragma once

// Where the sequences of a batch have their recurrent states. This header needs no CUDA.
//
// A cache has a row for each cell, and then the same again for each snapshot that a draft can be rolled back to:
//
//   slot 0   | . . [first . . . n_seqs . . .][. idle .] . . |     the state after the last token
//   slot 1   | . . [                        ]           . . |     and after the one before
//
// Sequence i starts from row rows[i], and ends in cell first + i. Nearly always that row is one of the same cell, so a
// kernel can work in place. But the rows are known only on the GPU, and when sequences come, go or fork, one may start
// from a cell that another overwrites. So one launch at the start of a graph moves such states to their own cells.

#include "ggml.h"

struct ggml_backend_cuda_context;

constexpr int STATE_CELLS_MAX        = 256;
constexpr int STATE_CELLS_MAX_CACHES = 128;

struct state_cells {
    const int32_t * rows;

    int first;
    int n_seqs;
    int n_cells;    // those beyond the sequences' own take the states of idle ones that were in the way
    int slot_rows;  // from a cell's row to that of its next snapshot
    int zeroed;     // a row among these cells that counts as zeros, or -1

    bool gathered;  // whether ggml_cuda_gather_states has run
};

struct state_cache {
    float * rows;
    size_t  row_size;  // floats, a multiple of 4
};

struct state_gather_args {
    state_cells cells;
    state_cache caches[STATE_CELLS_MAX_CACHES];
    int         n_caches;
};

// Starts after all earlier work.
void ggml_cuda_gather_states(ggml_backend_cuda_context & ctx, const state_gather_args & args);
