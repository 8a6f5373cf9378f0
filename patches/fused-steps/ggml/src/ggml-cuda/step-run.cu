#include "step-run.cuh"

#include "mmv-stream.h"
#include "overlap.h"
#include "step-cache.h"

// Why no graph is planned, or null.
static const char * steps_obstacle(const int device, const bool enabled) {
    static const bool off = getenv("GGML_CUDA_STREAM") && atoi(getenv("GGML_CUDA_STREAM")) == 0;

    return !ggml_cuda_mmv_stream_method(device) ? "they need an NVIDIA GPU from Ampere on" :
           off                                  ? "GGML_CUDA_STREAM=0" :
           !enabled                             ? "GGML_CUDA_DISABLE_FUSION or GGML_CUDA_GRAPH_OPT is set" : nullptr;
}

// The first product and the first attention of a graph show whether it is a prompt, for which planning would only cost time.
static bool steps_may_apply(const ggml_cgraph * cgraph) {
    bool seen_product = false;

    for (int i = 0; i < cgraph->n_nodes; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];
        if (!step_graph::computes(node)) {
            continue;
        }
        if (node->op == GGML_OP_FLASH_ATTN_EXT) {
            return node->src[0]->ne[1] <= STEP_MAX_DRAFT;
        }
        if (node->op == GGML_OP_MUL_MAT && !seen_product && ggml_nrows(node) <= MMV_STREAM_MAX_TOKENS) {
            return true;
        }
        seen_product |= node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    }
    return !seen_product;
}

ggml_cuda_steps::ggml_cuda_steps(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, const bool enabled) :
        ctx(ctx), part(std::make_unique<ggml_cgraph>(*cgraph)) {
    static thread_local step_cache cache;
    static thread_local uint64_t   noted_uid = 0;

    ggml_cuda_overlap_barred = true;

    if (cgraph->n_nodes == 0 || !steps_may_apply(cgraph)) {
        return;
    }
    if (const char * obstacle = steps_obstacle(ctx.device, enabled)) {
        if (std::exchange(noted_uid, cgraph->uid) != cgraph->uid) {
            step_news_note(cgraph, ctx.device, nullptr, obstacle);
        }
        return;
    }

    step_cache::entry & cached = cache.find(cgraph, ctx.device);

    const bool is_new = !cached.plan;
    if (is_new) {
        cached.plan = std::make_unique<step_plan>(cgraph, ctx.device);
        step_news_note(cgraph, ctx.device, cached.plan.get(), nullptr);
    }
    if (cached.plan->added().empty()) {
        return;
    }

    // a plan is bound once, and the pool nearly always gives the same memory again
    char * memory = cached.plan->scratch_size() > 0 ? scratch.alloc(ctx.pool(), cached.plan->scratch_size()) : nullptr;
    if (is_new || memory != cached.scratch) {
        if (!is_new) {
            cached.plan = std::make_unique<step_plan>(cgraph, ctx.device);
        }
        cached.plan->bind(memory);
        cached.scratch = memory;
    }

    plan = cached.plan.get();
    plan->swap_diverted();
    part->n_nodes = 0;
}

ggml_cuda_steps::~ggml_cuda_steps() {
    if (plan) {
        plan->swap_diverted();
    }
}

bool ggml_cuda_steps::passes_over(const int i) const {
    return plan && (plan->replaced(i) || !step_graph::computes(plan->graph.cgraph->nodes[i]));
}

bool ggml_cuda_steps::replaces(const ggml_tensor * node) const {
    return plan && plan->replaced(plan->graph.index(node));
}

bool ggml_cuda_steps::acts_before(const int i) const {
    return plan && !plan->before(i).empty();
}

bool ggml_cuda_steps::run_before(const int i) {
    if (!plan) {
        return false;
    }

    for (const step_plan::action & action : plan->before(i)) {
        if (action.step) {
            // what is constant in this graph may have been written by the one before it
            action.step->launch(ctx, started);
            started = !action.step->must_finish();
        } else if (action.src) {
            CUDA_CHECK(cudaMemcpyAsync(action.dst, action.src, action.size, cudaMemcpyDeviceToDevice, ctx.stream()));
        } else {
            CUDA_CHECK(cudaMemsetAsync(action.dst, 0, action.size, ctx.stream()));
        }
    }

    // upstream's next kernel no longer follows the launch that it follows upstream
    ggml_cuda_overlap_barred |= plan->replaced(i) || !plan->before(i).empty();

    return plan->replaced(i);
}

ggml_cgraph * ggml_cuda_steps::fusable_from(const int i) {
    if (plan && part->n_nodes <= i) {
        part->n_nodes = plan->fusable_end(i);

        // upstream may have fused this node with the one before it
        ggml_cuda_overlap_barred = true;
    }
    return part.get();
}
