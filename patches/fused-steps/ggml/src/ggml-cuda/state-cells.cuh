#pragma once

#include "common.cuh"
#include "state-cells.h"

// Whether the gather moves this row, from which cell i starts.
static __device__ __forceinline__ bool state_cells_move(const state_cells & cells, const int i, const int row) {
    return row == cells.zeroed || (i < cells.n_seqs ? row % cells.slot_rows : row) != cells.first + i;
}

// The row that holds a sequence's state. No other sequence writes it.
static __device__ __forceinline__ int state_cells_source(const state_cells & cells, const int seq) {
    const int row = __ldcg(cells.rows + seq);

    return cells.gathered && state_cells_move(cells, seq, row) ? cells.first + seq : row;
}

// The row for its state before its last `slot` tokens.
static __device__ __forceinline__ int state_cells_target(const state_cells & cells, const int seq, const int slot) {
    return slot * cells.slot_rows + cells.first + seq;
}
