#pragma once

#include "llama-guess.h"
#include "llama-memory-parts.h"

#include <utility>
#include <vector>

// Puts back where the caches search for free cells, at the end of a scope. Finding cells for a batch moves that place,
// in the caches of other sequences too, and taking the batch out again does not always lead back.
//
// For a batch of `n_kept` tokens, it also puts back the cells that it evicts from a sliding window. A rejected draft
// may bring them into view again, and their number decides where later tokens go, and thus how attention rounds.
class llama_memory_heads {
  public:
    llama_memory_heads(llama_memory_i * mem, uint32_t n_kept) {
        for (llama_kv_cache * kv : caches_of(mem)) {
            heads.emplace_back(kv, kv->v_heads);

            for (uint32_t s = 0; n_kept > 0 && has_window(*kv) && s < kv->n_stream; ++s) {
                if (!finds_empty(kv->v_cells[s], kv->v_heads[s], n_kept)) {
                    std::vector<uint32_t> idxs = evictable(*kv, kv->v_cells[s]);

                    llama_kv_cells before = kv->v_cells[s].cp(idxs);
                    streams.push_back({ kv, s, std::move(idxs), std::move(before) });
                }
            }
        }
    }

    ~llama_memory_heads() {
        for (auto & [kv, kept] : heads) {
            kv->v_heads = std::move(kept);
        }

        for (const stream & s : streams) {
            llama_kv_cells & cells = s.kv->v_cells[s.id];

            std::vector<uint32_t> from;
            std::vector<uint32_t> to;
            for (uint32_t j = 0; j < s.idxs.size(); ++j) {
                if (cells.is_empty(s.idxs[j]) || cells.seq_count(s.idxs[j]) != s.before.seq_count(j)) {
                    from.push_back(j);
                    to.push_back(s.idxs[j]);
                }
            }
            cells.set(to, s.before.cp(from));
        }
    }

    // the keys and values of the kept cells that now belong to other tokens
    std::vector<llama_span> overwritten() const {
        std::vector<llama_span> spans;

        for (const stream & s : streams) {
            std::vector<std::pair<uint32_t, uint32_t>> runs;  // the first cell, and how many
            for (uint32_t j = 0; j < s.idxs.size(); ++j) {
                if (!is_taken(s, j)) {
                    continue;
                }
                if (runs.empty() || runs.back().first + runs.back().second != s.idxs[j]) {
                    runs.emplace_back(s.idxs[j], 0);
                }
                runs.back().second++;
            }

            for (const ggml_tensor * t : tensors_of(*s.kv)) {
                for (const auto & [first, n] : runs) {
                    spans.push_back({ (char *) t->data + s.id * t->nb[2] + first * t->nb[1], n * t->nb[1] });
                }
            }
        }

        return spans;
    }

    // The room that those take for each token. It is 0 if values are transposed, since a cell is then no span.
    static size_t cell_room(llama_memory_i * mem) {
        size_t size = 0;

        for (const llama_kv_cache * kv : caches_of(mem)) {
            if (kv->v_trans) {
                return 0;
            }
            for (const ggml_tensor * t : tensors_of(*kv)) {
                size += has_window(*kv) ? llama_span{ nullptr, t->nb[1] }.room() : 0;
            }
        }

        return size;
    }

  private:
    struct stream {
        llama_kv_cache *      kv;
        uint32_t              id;
        std::vector<uint32_t> idxs;
        llama_kv_cells        before;  // one for each of `idxs`
    };

    std::vector<std::pair<llama_kv_cache *, std::vector<uint32_t>>> heads;

    std::vector<stream> streams;

    static std::vector<llama_kv_cache *> caches_of(llama_memory_i * mem) {
        llama_memory_i * attn = llama_memory_parts(mem).attn;

        if (auto * iswa = dynamic_cast<llama_kv_cache_iswa *>(attn)) {
            return { iswa->get_base(), iswa->get_swa() };
        }
        if (attn) {
            return { static_cast<llama_kv_cache *>(attn) };
        }
        return {};
    }

    static bool has_window(const llama_kv_cache & kv) { return kv.swa_type != LLAMA_SWA_TYPE_NONE; }

    static std::vector<const ggml_tensor *> tensors_of(const llama_kv_cache & kv) {
        std::vector<const ggml_tensor *> tensors;
        for (const auto & layer : kv.layers) {
            for (const ggml_tensor * t : { layer.k, layer.v }) {
                if (t) {
                    tensors.push_back(t);
                }
            }
        }
        return tensors;
    }

    // Whether a search for up to `n` cells starts at `head` and meets only empty ones, as with --swa-full.
    static bool finds_empty(const llama_kv_cells & cells, uint32_t head, uint32_t n) {
        return head <= cells.get_used() + 2 && head >= cells.used_max_p1() && head + n <= cells.size();
    }

    // A shared cell is never taken, but a sequence leaves it once a later cell of its own is.
    static std::vector<uint32_t> evictable(const llama_kv_cache & kv, const llama_kv_cells & cells) {
        std::vector<uint32_t> idxs;

        for (uint32_t i = 0, end = cells.used_max_p1(); i < end; ++i) {
            if (!cells.is_empty(i) &&
                (cells.seq_count(i) > 1 || llama_hparams::is_masked_swa(kv.n_swa, kv.swa_type, cells.pos_get(i),
                                                                        cells.seq_pos_max(cells.seq_get(i)) + 1))) {
                idxs.push_back(i);
            }
        }

        return idxs;
    }

    static bool is_taken(const stream & s, uint32_t j) {
        const llama_kv_cells & cells = s.kv->v_cells[s.id];

        const uint32_t i = s.idxs[j];

        return s.before.seq_count(j) == 1 && !cells.is_empty(i) &&
               (cells.pos_get(i) != s.before.pos_get(j) || !cells.seq_has(i, s.before.seq_get(j)));
    }
};
