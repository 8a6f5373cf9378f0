#pragma once

// Decides which caches stay folded in a graph, as state-folds.h explains. Nothing here needs CUDA.

#include "state-folds.h"
#include "step-states.h"

constexpr const char * STEP_FOLDS_PATH = "fold-snapshots";

bool step_folds_enabled();

// For the log.
bool         step_folds_any(const step_plan & plan);
const char * step_folds_obstacle();

// Whether the step that computes last may take these states folded, and leave them so.
bool step_may_fold(const step_graph & graph, const step_state & states, const ggml_tensor * last);

// The caches of this device that may be folded, and that the graph uses in any other way. The plan may be null.
std::vector<state_cache> step_caches_to_unfold(const ggml_cgraph * cgraph, int device, const step_plan * plan);
