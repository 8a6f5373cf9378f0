#pragma once

#include "llama-kv-cells.h"

#include <algorithm>
#include <vector>

// If the cells of a sequence are the first columns of a mask, this writes the row that keeps just those, lists the ones
// from position `p_min` on in `recent`, and returns true. `rows`, unless null, has the cell of each column: those of
// this sequence and perhaps of others, and then -1.
template <typename T>
bool llama_kv_mask_sequence(const llama_kv_cells & cells, llama_seq_id seq_id, llama_pos p_min, const int32_t * rows,
                            T * mask, int64_t n_kv, T keep, T drop, std::vector<uint32_t> & recent) {
    const int64_t n = cells.seq_n_cells(seq_id);

    if (n > n_kv || (rows ? n < n_kv && rows[n] >= 0 : n != cells.used_max_p1())) {
        return false;
    }

    std::fill(mask, mask + n, keep);
    std::fill(mask + n, mask + n_kv, drop);

    const size_t n_recent = cells.seq_n_cells(seq_id, p_min);

    for (int64_t column = n; column-- > 0 && recent.size() < n_recent;) {
        if (cells.pos_get(rows ? rows[column] : column) >= p_min) {
            recent.push_back(column);
        }
    }

    return true;
}
