#include "step-news.h"

#include "fattn-decode.h"
#include "ggml-fattn-hint.h"
#include "step-plan.h"

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

struct step_path {
    std::string obstacle;  // empty if it is on
    bool        reported = false;
};

static std::map<std::string, step_path> step_paths;
static std::mutex                       step_paths_mutex;
static std::atomic<bool>                step_has_news = false;

// Only being taken overrides what is known.
template <typename Why>
static void step_news_set(const char * name, const bool taken, const Why & why) {
    const auto [path, is_new] = step_paths.try_emplace(name);
    if (is_new || (taken && !path->second.obstacle.empty())) {
        path->second  = { taken ? "" : std::string(why()) };
        step_has_news = true;
    }
}

static std::string step_attention_obstacle(const ggml_tensor * node, const int device) {
    const ggml_tensor * K = node->src[1];
    const ggml_tensor * V = node->src[2];

    if (!ggml_cuda_flash_attn_ext_decode_supported(device, GGML_TYPE_F16, GGML_TYPE_F16, 128, 128)) {
        return "it needs an NVIDIA GPU from Ampere on, and GGML_CUDA_FA_DECODE must not be 0";
    }
    if (!ggml_cuda_flash_attn_ext_decode_supported(device, K->type, V->type, 128, 128)) {
        return "it needs a cache in f16, q8_0 or q4_0";
    }
    if (!ggml_cuda_flash_attn_ext_decode_supported(device, K->type, V->type, K->ne[0], V->ne[0])) {
        return "it has no kernel for heads of " + std::to_string(K->ne[0]) + " and " + std::to_string(V->ne[0]);
    }
    if (!ggml_fattn_get_long_tail(node)) {
        return "it needs every layer's cache on the GPU, no indexer or ALiBi, and LLAMA_KV_PAD_MIN unset or above 256";
    }
    return "it has no kernel for this kind of attention";
}

void step_news_note(const ggml_cgraph * cgraph, const int device, const step_plan * plan, const char * obstacle) {
    const std::lock_guard<std::mutex> lock(step_paths_mutex);

    for (int i = 0; i < cgraph->n_nodes; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];
        if (!step_graph::computes(node)) {
            continue;
        }

        const auto fused = [&](const char * name, const char * what) {
            step_news_set(name, plan && plan->replaced(i), [&] {
                return obstacle ? obstacle :
                                  std::string("no step takes this model's ") + what + " in " +
                                      ggml_type_name(node->src[0]->type);
            });
        };

        if (node->op == GGML_OP_MUL_MAT && ggml_nrows(node) == 1 && strncmp(node->src[0]->name, "blk.", 4) == 0 &&
            !strstr(node->src[0]->name, "gate_inp")) {
            fused("fused-steps", "matrices");
        } else if (node->op == GGML_OP_MUL_MAT_ID && node->ne[2] == 1) {
            fused("fused-experts", "router, or its experts");
        } else if (node->op == GGML_OP_GATED_DELTA_NET && node->src[0]->ne[2] * node->src[0]->ne[3] == 1) {
            fused("fused-delta-net", "delta net");
        } else if (node->op == GGML_OP_FLASH_ATTN_EXT && node->src[0]->ne[1] == 1) {
            step_news_set("decode-attention", ggml_cuda_flash_attn_ext_decode_applies(device, node),
                          [&] { return step_attention_obstacle(node, device); });
        } else if (node->op == GGML_OP_SOFT_MAX && node->src[1] && node->ne[1] == 1) {
            step_news_set("decode-attention", false, [] { return "flash attention is off"; });
        }
    }
}

void step_news_report(bool (*report)(const char * name, const char * obstacle)) {
    if (!step_has_news.exchange(false)) {
        return;
    }

    const std::lock_guard<std::mutex> lock(step_paths_mutex);

    for (auto & [name, path] : step_paths) {
        if (!path.reported) {
            report(name.c_str(), path.obstacle.empty() ? nullptr : path.obstacle.c_str());
            path.reported = true;
        }
    }
}
