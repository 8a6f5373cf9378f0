#pragma once

// What a step needs to work on recurrent states in place, where the graph fetches them from a cache and stores the
// next ones. Nothing here needs CUDA.

#include "state-cells.h"
#include "step-plan.h"

#include <initializer_list>

// All the nodes that touch a cache, in their order.
struct step_state {
    const ggml_tensor * clear = nullptr;  // optional
    const ggml_tensor * fetch = nullptr;
    const ggml_tensor * idle  = nullptr;  // optional: stores the states that only change their cell
    const ggml_tensor * store = nullptr;

    state_cells cells   = {};
    int         n_slots = 0;  // that the store writes
};

using step_states = std::initializer_list<const step_state *>;

// The states that a node reads as t, and whose successors are stored before last. The store copies floats that lie
// side by side, slot after slot, and the caller must check where they come from.
bool step_match_state(const step_graph & graph, const ggml_tensor * t, int64_t n_seqs, const ggml_tensor * last,
                      step_state & match);

// The same for the last inputs of a convolution, to which this GGML_OP_CONCAT appends the new ones.
bool step_match_window(const step_graph & graph, const ggml_tensor * concat, const ggml_tensor * last,
                       step_state & match);

// Whether they are in the same cells, and nothing needs what was fetched once a step computes last from these inputs.
bool step_may_use_states(const step_graph & graph, step_states states, const ggml_tensor * last,
                         std::initializer_list<const ggml_tensor *> inputs);

// Leaves their nodes to the step.
void step_use_states(step_plan & plan, fused_step & step, state_cells & cells, step_states states);

state_cache step_cache_of(const step_state & state);
