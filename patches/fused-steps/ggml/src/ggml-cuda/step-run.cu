#include "step-run.cuh"

#include "fattn-decode.h"
#include "mmv-stream.h"
#include "step-plan.h"

#include <string>

static bool steps_switched_off() {
    static const bool off = getenv("GGML_CUDA_STREAM") && atoi(getenv("GGML_CUDA_STREAM")) == 0;
    return off;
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
            return node->src[0]->ne[1] <= MMV_STREAM_MAX_TOKENS;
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
    if (!enabled || cgraph->n_nodes == 0 || steps_switched_off() || !ggml_cuda_mmv_stream_method(ctx.device) || !steps_may_apply(cgraph)) {
        return;
    }

    plan = std::make_unique<step_plan>(cgraph, ctx.device);
    if (plan->added().empty()) {
        plan.reset();
        return;
    }
    plan->bind(plan->scratch_size() > 0 ? scratch.alloc(ctx.pool(), plan->scratch_size()) : nullptr);
    part->n_nodes = 0;
}

ggml_cuda_steps::~ggml_cuda_steps() = default;

bool ggml_cuda_steps::passes_over(const int i) const {
    return plan && (plan->replaced(i) || !step_graph::computes(plan->graph.cgraph->nodes[i]));
}

bool ggml_cuda_steps::run_before(const int i) {
    if (!plan) {
        return false;
    }

    for (const step_plan::action & action : plan->before(i)) {
        if (action.step) {
            // what is constant in this graph may have been written by the one before it
            action.step->launch(ctx, started);
            started = true;
        } else if (action.src) {
            CUDA_CHECK(cudaMemcpyAsync(action.dst, action.src, action.size, cudaMemcpyDeviceToDevice, ctx.stream()));
        } else {
            CUDA_CHECK(cudaMemsetAsync(action.dst, 0, action.size, ctx.stream()));
        }
    }
    return plan->replaced(i);
}

ggml_cgraph * ggml_cuda_steps::fusable_from(const int i) {
    if (plan && part->n_nodes <= i) {
        part->n_nodes = plan->fusable_end(i);
    }
    return part.get();
}

const char * ggml_cuda_steps_describe() {
    static const std::string text = [] {
        const auto set = [](const char * name) { return getenv(name) && atoi(getenv(name)) != 0; };

        std::string line;
        for (int device = 0; device < ggml_cuda_info().device_count; ++device) {
            const char * method = ggml_cuda_mmv_stream_method(device);

            line += (device > 0 ? "; " GGML_CUDA_NAME : GGML_CUDA_NAME) + std::to_string(device) + ": fused steps ";
            line += !method                          ? "off (they need an NVIDIA GPU from Ampere on)" :
                    steps_switched_off()             ? "off (GGML_CUDA_STREAM=0)" :
                    set("GGML_CUDA_DISABLE_FUSION")  ? "off (GGML_CUDA_DISABLE_FUSION)" :
                    set("GGML_CUDA_GRAPH_OPT")       ? "off where GGML_CUDA_GRAPH_OPT uses several streams" :
                                                       std::string("on (") + method + ")";
            line += ggml_cuda_flash_attn_ext_decode_supported(device, GGML_TYPE_F16, GGML_TYPE_F16, 128, 128) ? ", decode attention on" :
                    method ? ", decode attention off (GGML_CUDA_FA_DECODE=0, or a build without flash attention)" : ", decode attention off";
        }
        return line;
    }();
    return text.c_str();
}
