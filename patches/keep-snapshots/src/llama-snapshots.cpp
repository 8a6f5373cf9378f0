#include "llama-snapshots.h"

#include "llama-memory-recurrent.h"

#include <algorithm>
#include <numeric>
#include <tuple>

static llama_seq_id sequence_of(const llama_ubatch & ubatch, const uint32_t s) {
    return ubatch.seq_id[s * ubatch.n_seq_tokens][0];
}

// Makes the first micro-batch, which has just been placed, move all the cells: its own come first, then the others in
// the order in which the batch is done with them.
static void arrange(llama_memory_recurrent & memory, const std::vector<llama_ubatch> & ubatches) {
    const std::vector<llama_memory_recurrent::mem_cell> before = memory.cells;

    std::vector<size_t> ranks(memory.size, SIZE_MAX);

    size_t rank = ubatches[0].n_seqs;
    for (const llama_ubatch & ubatch : ubatches) {
        for (uint32_t s = 0; s < ubatch.n_seqs; ++s) {
            const llama_seq_id sequence = sequence_of(ubatch, s);

            if (uint32_t(sequence) < memory.size && before[sequence].tail >= 0) {
                ranks[before[sequence].tail] = rank++;
            }
        }
    }
    std::iota(ranks.begin() + memory.head, ranks.begin() + memory.head + ubatches[0].n_seqs, 0);

    std::vector<uint32_t> order(memory.size);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) { return ranks[a] < ranks[b]; });

    for (uint32_t i = 0; i < memory.size; ++i) {
        const auto & old  = before[order[i]];
        auto &       cell = memory.cells[i];

        const bool staged = order[i] >= memory.head && order[i] < memory.head + memory.n;

        cell.pos    = old.pos;
        cell.rs_max = old.rs_max;
        cell.seq_id = old.seq_id;
        cell.src0   = old.is_empty() ? i : staged ? old.src0 : old.src;
        cell.src    = old.is_empty() ? -1 : int32_t(i);

        // the tail that a cell holds is that of the sequence with its number
        for (const llama_seq_id sequence : old.seq_id) {
            memory.cells[sequence].tail = i;
        }
    }
    memory.head = 0;
    memory.n    = memory.size;
}

static bool place(llama_memory_recurrent & memory, const std::vector<llama_ubatch> & ubatches, const size_t i,
                  const bool arranged) {
    if (!memory.find_slot(ubatches[i])) {
        return false;
    }
    if (i == 0 && arranged) {
        arrange(memory, ubatches);
    }
    for (uint32_t idle = memory.head + ubatches[i].n_seqs; idle < memory.head + memory.n; ++idle) {
        if (memory.cells[idle].src0 != int32_t(idle)) {
            memory.cells[idle].rs_max = 0;
        }
    }
    return true;
}

// Tries the batch out, and leaves the memory as it was.
static bool loses(llama_memory_recurrent & memory, const std::vector<llama_ubatch> & ubatches, const bool arranged) {
    if (memory.n_rs_seq == 0 || ubatches.size() < 2) {
        return false;
    }

    auto       state  = std::tie(memory.cells, memory.head, memory.used, memory.n, memory.rs_z);
    const auto before = std::make_tuple(memory.cells, memory.head, memory.used, memory.n, memory.rs_z);

    std::map<llama_seq_id, uint32_t> promised;

    bool placed = true;
    for (size_t i = 0; placed && i < ubatches.size(); ++i) {
        placed = place(memory, ubatches, i, arranged);

        for (uint32_t s = 0; placed && s < ubatches[i].n_seqs; ++s) {
            promised[sequence_of(ubatches[i], s)] = memory.cells[memory.head + s].rs_max;
        }
    }
    const bool lost = placed && std::any_of(promised.begin(), promised.end(), [&](const auto & each) {
                          return memory.cells[memory.cells[each.first].tail].rs_max != each.second;
                      });

    state = before;
    return lost;
}

bool llama_would_lose_snapshots(llama_memory_recurrent & memory, const std::vector<llama_ubatch> & ubatches) {
    return loses(memory, ubatches, false) && loses(memory, ubatches, true);
}

void llama_place_ubatch(llama_memory_recurrent & memory, const std::vector<llama_ubatch> & ubatches, const size_t i) {
    place(memory, ubatches, i, i == 0 && loses(memory, ubatches, false));

    // An idle sequence's rollback is carried out now, and a further one would count from the wrong snapshot.
    for (uint32_t idle = memory.head + ubatches[i].n_seqs; idle < memory.head + memory.n; ++idle) {
        auto & cell = memory.cells[idle];

        if (!cell.is_empty() && memory.rs_idx[*cell.seq_id.begin()] != 0) {
            cell.rs_max = 0;
        }
    }
}
