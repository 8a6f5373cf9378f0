#include "step-news.h"

#include "fattn-decode.h"
#include "ggml-fattn-hint.h"
#include "step-plan.h"

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

struct step_path {
    std::string obstacle;  // empty if it is on
    bool        reported = false;
};

static std::map<std::string, step_path> step_paths;
static std::mutex                       step_paths_mutex;
static std::atomic<bool>                step_has_news = false;

static std::string step_attention_obstacle(const ggml_tensor * node, const int device) {
    const ggml_tensor * K = node->src[1];
    const ggml_tensor * V = node->src[2];

    if (!ggml_cuda_flash_attn_ext_decode_supported(device, GGML_TYPE_F16, GGML_TYPE_F16, 128, 128)) {
        return "it needs an NVIDIA GPU from Ampere on, and GGML_CUDA_FA_DECODE must not be 0";
    }
    if (K->data == V->data && K->ne[0] != V->ne[0]) {
        return "latent attention needs its step, a cache in f16, quantised matrices and no indexer";
    }
    if (!ggml_cuda_flash_attn_ext_decode_supported(device, K->type, V->type, 128, 128)) {
        return "it needs a cache in f16, q8_0 or q4_0";
    }
    if (!ggml_cuda_flash_attn_ext_decode_supported(device, K->type, V->type, K->ne[0], V->ne[0])) {
        return "it has no kernel for heads of " + std::to_string(K->ne[0]) + " and " + std::to_string(V->ne[0]);
    }
    if (!ggml_fattn_get_long_tail(node)) {
        return "it needs the cache on one GPU, no indexer or ALiBi, and LLAMA_KV_PAD_MIN unset or above 256";
    }
    return "it has no kernel for this kind of attention";
}

// The path that would serve a node of a single token, or null.
static const char * step_path_of(const ggml_tensor * node) {
    const ggml_tensor * first = node->src[0];

    switch (node->op) {
        case GGML_OP_MUL_MAT:
            return ggml_nrows(node) == 1 && strncmp(first->name, "blk.", 4) == 0 && !strstr(first->name, "gate_inp") ?
                       "fused-steps" :
                       nullptr;
        case GGML_OP_MUL_MAT_ID:
            return node->ne[2] == 1 ? "fused-experts" : nullptr;
        case GGML_OP_GATED_DELTA_NET:
            return first->ne[2] <= STEP_MAX_DRAFT ? "fused-delta-net" : nullptr;
        case GGML_OP_SSM_SCAN:
            return node->src[1]->ne[2] * node->src[1]->ne[3] == 1 ? "fused-mamba" : nullptr;
        case GGML_OP_FLASH_ATTN_EXT:
            return first->ne[1] == 1 ? "decode-attention" : nullptr;
        case GGML_OP_SOFT_MAX:
            return node->src[1] && node->ne[1] == 1 ? "decode-attention" : nullptr;
        default:
            return nullptr;
    }
}

static std::string step_obstacle(const ggml_tensor * node, const int device, const char * unplanned) {
    if (node->op == GGML_OP_FLASH_ATTN_EXT) {
        return step_attention_obstacle(node, device);
    }
    if (node->op == GGML_OP_SOFT_MAX) {
        return "flash attention is off";
    }
    if (unplanned) {
        return unplanned;
    }
    if (node->op == GGML_OP_GATED_DELTA_NET) {
        return step_delta_net_enabled() ? "no step takes this kind of delta net" : "GGML_CUDA_DELTA_NET=0";
    }
    if (node->op == GGML_OP_SSM_SCAN) {
        return "it needs Mamba-2, and GGML_CUDA_STREAM_MAMBA must not be 0";
    }
    return std::string("no step takes this model's ") +
           (node->op == GGML_OP_MUL_MAT ? "matrices" : "router, or its experts") + " in " +
           ggml_type_name(node->src[0]->type);
}

void step_news_note(const ggml_cgraph * cgraph, const int device, const step_plan * plan, const char * obstacle) {
    struct tally {
        int                 lead   = 0;  // of the nodes that take the path over those that do not
        const ggml_tensor * missed = nullptr;
    };

    std::map<std::string_view, tally> tallies;
    for (int i = 0; i < cgraph->n_nodes; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];

        if (const char * name = step_graph::computes(node) ? step_path_of(node) : nullptr) {
            const bool taken = (plan && plan->replaced(i)) || (node->op == GGML_OP_FLASH_ATTN_EXT &&
                                                               ggml_cuda_flash_attn_ext_decode_applies(device, node));

            tallies[name].lead += taken ? 1 : -1;
            if (!taken) {
                tallies[name].missed = node;
            }
        }
    }

    const std::lock_guard<std::mutex> lock(step_paths_mutex);

    for (const auto & [name, found] : tallies) {
        const bool on = found.lead >= 0;

        const auto [path, is_new] = step_paths.try_emplace(std::string(name));
        if (is_new || (on && !path->second.obstacle.empty())) {
            path->second  = { on ? "" : step_obstacle(found.missed, device, obstacle) };
            step_has_news = true;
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
