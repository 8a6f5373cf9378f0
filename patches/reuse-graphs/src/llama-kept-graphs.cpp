#include "llama-kept-graphs.h"

#include "ggml-sched-kept.h"
#include "llama-context.h"

#include <algorithm>
#include <cstring>
#include <utility>

// such a sampler remembers its inputs in the graph that was built last
static bool has_inputs(llama_sampler * chain) {
    for (int i = 0; i < llama_sampler_chain_n(chain); ++i) {
        if (llama_sampler_chain_get(chain, i)->iface->backend_set_input) {
            return true;
        }
    }
    return false;
}

const char * llama_context::keep_graphs() {
    if (graph_reuse_disable) {
        return "graphs are not reused";
    }
    if (cparams.pipeline_parallel) {
        return "several GPUs work as a pipeline";
    }
    if (moe_cache) {
        return "experts are cached on the GPU";
    }

    // other backends keep something for each tensor, and drop it when the next graph is allocated
    for (ggml_backend_t backend : backend_ptrs) {
        ggml_backend_dev_t dev = ggml_backend_get_device(backend);
        ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(dev);

        if (ggml_backend_dev_buffer_type(dev) != ggml_backend_cpu_buffer_type() &&
            (!reg || strcmp(ggml_backend_reg_name(reg), "CUDA") != 0)) {
            return "a device is neither CUDA nor the CPU";
        }
    }

    kept.enabled = true;

    return nullptr;
}

void llama_context::choose_graph(const llama_ubatch & ubatch, const llama_memory_context_i * mctx,
                                 llm_graph_type gtype) {
    if (!kept.enabled) {
        return;
    }

    // whatever forgets the graph in use may have changed the others' tensors, or what a scheduler is like
    if (!gf_res_prev_active || std::any_of(sampling.samplers.begin(), sampling.samplers.end(),
                                           [](auto & s) { return has_inputs(s.second); })) {
        kept.graphs.clear();
        kept.spares.clear();
        kept.is_small = ubatch.n_tokens <= llama_kept_graphs::N_TOKENS;
        return;
    }

    size_t buffer_size = 0;
    for (ggml_backend_t backend : backend_ptrs) {
        buffer_size += ggml_backend_sched_get_buffer_size(sched.get(), backend);
    }
    if (std::exchange(kept.buffer_size, buffer_size) != buffer_size) {
        kept.spares.splice(kept.spares.end(), kept.graphs);
    }

    llm_graph_result_ptr & res = gf_res_prev[n_outputs > 0];
    if (res.get() != gf_res_prev_active) {
        std::swap(gf_res_prev[0], gf_res_prev[1]);
    }

    const bool was_small = std::exchange(kept.is_small, ubatch.n_tokens <= llama_kept_graphs::N_TOKENS);

    const llm_graph_params params = graph_params(res.get(), ubatch, mctx, gtype);
    if (res->can_reuse(params)) {
        return;
    }

    const auto found   = std::find_if(kept.graphs.begin(), kept.graphs.end(),
                                      [&](auto & graph) { return graph.res->can_reuse(params); });
    const bool is_kept = found != kept.graphs.end();

    if (!is_kept) {
        LLAMA_LOG_DEBUG("%s: building a graph for %u tokens\n", __func__, ubatch.n_tokens);
    }

    // bring the graph that is to be used, or replaced, to the front
    if (is_kept) {
        kept.graphs.splice(kept.graphs.begin(), kept.graphs, found);
    } else if (!was_small) {
        return;
    } else if (!kept.spares.empty()) {
        kept.graphs.splice(kept.graphs.begin(), kept.spares, kept.spares.begin());
    } else if (kept.graphs.size() == llama_kept_graphs::N_GRAPHS) {
        kept.graphs.splice(kept.graphs.begin(), kept.graphs, std::prev(kept.graphs.end()));
    } else {
        // making a scheduler is all that sched_new does
        ggml_backend_sched_ptr in_use = std::move(sched);
        sched_new(sched_params_cur);
        kept.graphs.push_front(
            { std::exchange(sched, std::move(in_use)), std::make_unique<llm_graph_result>(res->get_max_nodes()) });
    }

    llama_kept_graphs::graph & other = kept.graphs.front();

    ggml_backend_sched_swap_buffers(sched.get(), other.sched.get());
    std::swap(sched, other.sched);
    std::swap(res, other.res);

    gf_res_prev_active = is_kept ? res.get() : nullptr;

    if (!was_small) {
        kept.spares.splice(kept.spares.begin(), kept.graphs, kept.graphs.begin());
    }
}

const char * llama_keep_graphs(llama_context * ctx) {
    return ctx->keep_graphs();
}
