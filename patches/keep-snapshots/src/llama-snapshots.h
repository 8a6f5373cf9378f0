#pragma once

// A micro-batch gathers its sequences in adjacent cells, and moves those that are in the way. Only their last states
// go along, so they can no longer be rolled back. That must not happen to a sequence whose tokens an earlier
// micro-batch of the same batch has only just verified.

#include <cstddef>
#include <vector>

class llama_memory_recurrent;
struct llama_ubatch;

// Whether it would, however the cells are arranged. It never does if each micro-batch has one sequence.
bool llama_would_lose_snapshots(llama_memory_recurrent & memory, const std::vector<llama_ubatch> & ubatches);

// Finds cells for micro-batch i. The first also arranges all the others if it has to.
void llama_place_ubatch(llama_memory_recurrent & memory, const std::vector<llama_ubatch> & ubatches, size_t i);
