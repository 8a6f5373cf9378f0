#include "step-cache.h"

#include "ggml-backend.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string_view>

// Covers all that a plan depends on: the tensors, where they lie, and what reads them outside this graph.
static uint64_t step_fingerprint(const ggml_cgraph * cgraph) {
    uint64_t hash = 0;

    const auto mix = [&](const uint64_t value) { hash = ((hash << 23 | hash >> 41) ^ value) * 0x9E3779B97F4A7C15; };

    const auto mix_tensor = [&](const ggml_tensor * t) {
        mix(uintptr_t(t));
        mix(std::hash<std::string_view>()({ (const char *) t, offsetof(ggml_tensor, name) }));
        mix(t->buffer ? ggml_backend_buffer_get_usage(t->buffer) : -1);
        mix(t->buffer ? uintptr_t(ggml_backend_buffer_get_type(t->buffer)) : 0);
    };

    for (int i = 0; i < cgraph->n_nodes; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];

        mix_tensor(node);
        mix(ggml_node_get_use_count(cgraph, i));
        for (const ggml_tensor * src : node->src) {
            if (src && (i == 0 || src != cgraph->nodes[i - 1])) {
                mix_tensor(src);
            }
            if (src && src->view_src) {
                mix_tensor(src->view_src);
            }
        }
    }
    return hash;
}

step_cache::entry & step_cache::find(const ggml_cgraph * cgraph, const int device) {
    const auto first = [&](const auto & matches) {
        return std::find_if(slots.begin(), slots.end(), [&](const slot & s) {
            return s.cgraph == cgraph && s.device == device && s.n_nodes == cgraph->n_nodes && matches(s);
        });
    };

    // the scheduler gives a graph a new uid whenever it changes
    auto found = first([&](const slot & s) { return s.uid != 0 && s.uid == cgraph->uid; });
    if (found == slots.end()) {
        const uint64_t fingerprint = step_fingerprint(cgraph);

        found = first([&](const slot & s) { return s.fingerprint == fingerprint; });
        if (found == slots.end()) {
            found = slots.insert(slots.begin(), { cgraph, device, cgraph->n_nodes, 0, fingerprint, {} });
            n_nodes += cgraph->n_nodes;
        }
        found->uid = cgraph->uid;
    }
    slots.splice(slots.begin(), slots, found);

    while ((n_nodes > MAX_NODES || slots.size() > MAX_SLOTS) && slots.size() > 1) {
        n_nodes -= slots.back().n_nodes;
        slots.pop_back();
    }
    return slots.front().kept;
}
