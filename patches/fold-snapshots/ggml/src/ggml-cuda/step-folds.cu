#include "step-folds.h"

#include "ggml-cuda.h"

#include <algorithm>
#include <cstdlib>
#include <set>

static_assert(STEP_MAX_DRAFT <= 1 + STATE_FOLD_MAX_UPDATES);

bool step_folds_enabled() {
    static const bool enabled = !getenv("GGML_CUDA_FOLD_SNAPSHOTS") || atoi(getenv("GGML_CUDA_FOLD_SNAPSHOTS")) != 0;
    return enabled;
}

bool step_folds_any(const step_plan & plan) {
    return std::any_of(plan.added().begin(), plan.added().end(), [](const auto & step) { return step->folds; });
}

const char * step_folds_obstacle() {
    return step_folds_enabled() ? "it needs fused-delta-net, and each state on one GPU" : "GGML_CUDA_FOLD_SNAPSHOTS=0";
}

bool step_may_fold(const step_graph & graph, const step_state & states, const ggml_tensor * last) {
    const ggml_tensor * cache = states.store->view_src;

    // the step stands for all the nodes that use the cache up to there
    return state_may_fold(cache) && graph.last_mention(cache) <= graph.index(last) &&
           (states.n_slots == 1 || states.cells.slot_rows == state_cache_of(cache).fold_cells);
}

std::vector<state_cache> step_caches_to_unfold(const ggml_cgraph * cgraph, const int device, const step_plan * plan) {
    // a view counts too, since an evaluation callback may read it
    std::set<const ggml_tensor *> used;
    for (int i = 0; i < cgraph->n_nodes; ++i) {
        for (const ggml_tensor * src : cgraph->nodes[i]->src) {
            if (src && state_may_fold(step_root(src))) {
                used.insert(step_root(src));
            }
        }
    }
    for (size_t i = 0; plan && !used.empty() && i < plan->added().size(); ++i) {
        used.erase(plan->added()[i]->folds);
    }

    std::vector<state_cache> caches;
    for (const ggml_tensor * cache : used) {
        if (ggml_backend_buffer_get_type(cache->buffer) == ggml_backend_cuda_buffer_type(device)) {
            caches.push_back(state_cache_of(cache));
        }
    }
    return caches;
}
