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

// The columns in which a causal row can differ from the row of the sequence's token before: those whose positions lie
// between the two tokens', or between the ends of their sliding windows.
class llama_kv_mask_changes {
  public:
    // `recent` has all columns that can differ between any two rows. `window` is 0 if there is none.
    std::vector<uint32_t> & between(const llama_kv_cells & cells, const int32_t * rows,
                                    const std::vector<uint32_t> & recent, llama_pos a, llama_pos b, llama_pos window) {
        if (by_position.empty()) {
            for (const uint32_t column : recent) {
                by_position.emplace_back(cells.pos_get(rows ? rows[column] : column), column);
            }
            std::sort(by_position.begin(), by_position.end());
        }

        columns.clear();
        add(std::min(a, b), std::max(a, b));
        if (window > 0) {
            add(std::min(a, b) - window, std::max(a, b) - window);
        }
        return columns;
    }

  private:
    using cell = std::pair<llama_pos, uint32_t>;

    std::vector<cell>     by_position;
    std::vector<uint32_t> columns;

    void add(llama_pos first, llama_pos last) {
        auto at = std::lower_bound(by_position.begin(), by_position.end(), cell(first, 0));
        for (; at != by_position.end() && at->first <= last; ++at) {
            columns.push_back(at->second);
        }
    }
};
