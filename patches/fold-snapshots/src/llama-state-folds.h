#pragma once

// Both sides of the promise in ggml-state-folds.h.

#include <cstdint>

class llama_memory_recurrent;
struct llama_hparams;

// Lets the backends fold the snapshots of this memory, which has just been allocated.
void llama_allow_folds(const llama_memory_recurrent & memory, const llama_hparams & hparams);

// To be called before these rows are read outside a graph.
void llama_unfold(const llama_memory_recurrent & memory, uint32_t first_row, uint32_t end_row);
