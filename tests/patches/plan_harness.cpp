// Plans the fused steps of a real model's graphs without a GPU, and follows every read and write of the plan.
//
//   plan_harness MODEL CACHE_TYPE TOKENS[@SEQUENCES]...
//
// decodes a batch of each size, and prints a line for each: its launches, and "stale:NAME" for a read of a tensor that is
// not where the reader looks. It begins with "kept" if the plan was at hand. The harness takes the place of the CPU
// back end's ggml_graph_compute, so nothing is computed. 4@025 is 4 tokens for each of the sequences 0, 2 and 5.
// SNAPSHOTS is the number of tokens that a recurrent state can be rolled back, and with FOLDS they may be folded.
// With APART, each sequence has a cache of its own.

#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "llama.h"

#include "step-cache.cu"

// every buffer counts as the device's
#define ggml_backend_buffer_get_type(buffer) ggml_backend_cuda_buffer_type(0)

#include "row-formula.cu"
#include "step-attention.cu"
#include "step-delta-net.cu"
#include "step-experts.cu"
#include "step-folds.cu"
#include "step-graph.cu"
#include "step-latent.cu"
#include "step-mamba.cu"
#include "step-norms.cu"
#include "step-plan.cu"
#include "step-products.cu"
#include "step-states.cu"
#include "step-rows.cu"

#include <cstdio>

ggml_backend_buffer_type_t ggml_backend_cuda_buffer_type(int) { return nullptr; }

bool ggml_cuda_mmv_float_supported(const mmv_stream_args & args) {
    return std::all_of(args.jobs, args.jobs + args.n_jobs, [](const mmv_stream_job & job) {
        return !ggml_is_quantized(job.type) && job.kind == MMV_STREAM_PLAIN && job.nrows <= MMV_STREAM_MAX_EXPERTS;
    });
}

bool ggml_cuda_mmv_stream_supported(int, const mmv_stream_args & args) {
    return std::all_of(args.jobs, args.jobs + args.n_jobs, [&](const mmv_stream_job & job) {
        return job.type != GGML_TYPE_F32 && ggml_is_quantized(job.type) == ggml_is_quantized(args.jobs[0].type);
    });
}

// A draft of two tokens stands for one that is left to upstream's attention.
bool ggml_cuda_flash_attn_ext_decode_applies(int, const ggml_tensor * op) { return op->src[0]->ne[1] <= 4 && op->src[0]->ne[1] != 2; }

bool ggml_cuda_fattn_decode_as_draft(const ggml_tensor * op) { return op->src[0]->ne[1] > 1; }

size_t ggml_cuda_fattn_decode_scan_size(const ggml_tensor *) { return 64; }

void ggml_cuda_mmv_stream       (ggml_backend_cuda_context &, const mmv_stream_args &,     bool) { printf("products "); }
void ggml_cuda_mmv_float        (ggml_backend_cuda_context &, const mmv_stream_args &,     bool) { printf("router "); }
void ggml_cuda_fattn_qkv        (ggml_backend_cuda_context &, const fattn_qkv &,           bool) { printf("qkv "); }
void ggml_cuda_delta_net_step   (ggml_backend_cuda_context &, const delta_net_step_args &, bool) { printf("delta-net "); }
void ggml_cuda_gather_states    (ggml_backend_cuda_context &, const state_gather_args &)         { printf("gather "); }
void ggml_cuda_norm_chain       (ggml_backend_cuda_context &, const norm_chain_args &,     bool) { printf("norms "); }
void ggml_cuda_fattn_decode_step(ggml_backend_cuda_context &, const fattn_decode_step &)         { printf("attention "); }

bool ggml_cuda_flash_attn_ext_decode_supported(int, ggml_type, ggml_type, int64_t, int64_t) { return true; }
bool ggml_cuda_row_program_overlaps(int) { return true; }
bool ggml_cuda_head_products_supported(const head_products & p) { return ggml_is_quantized(p.type); }
bool ggml_cuda_latent_attention_pays(int, const ggml_tensor * op) { return op->ne[3] <= 8; }

void ggml_cuda_head_products   (ggml_backend_cuda_context &, const head_products &, const latent_token *, bool) { printf("heads "); }
void ggml_cuda_latent_attention(ggml_backend_cuda_context &, const latent_attention_args &,               bool) { printf("latent heads "); }
void ggml_cuda_mamba_step      (ggml_backend_cuda_context &, const mamba_step_args &,                     bool) { printf("mamba "); }
void ggml_cuda_row_program     (ggml_backend_cuda_context &, const row_program &,                         bool) { printf("rows "); }

// Which tensor's value lies where.
struct memory {
    struct range {
        const char        * begin;
        const char        * end;
        const ggml_tensor * tensor;
    };
    std::vector<range> ranges;

    void write(const void * to, size_t size, const ggml_tensor * tensor) {
        const range mine = {(const char *) to, (const char *) to + size, tensor};
        const auto  lost = [&](const range & other) { return other.begin < mine.end && mine.begin < other.end; };

        ranges.erase(std::remove_if(ranges.begin(), ranges.end(), lost), ranges.end());
        ranges.push_back(mine);
    }

    const ggml_tensor * at(const void * from) const {
        const auto it = std::find_if(ranges.begin(), ranges.end(), [&](const range & r) { return r.begin <= from && from < r.end; });
        return it == ranges.end() ? nullptr : it->tensor;
    }

    void read(const void * from, const ggml_tensor * tensor) const {
        if (!ggml_is_empty(tensor) && at(from) != step_root(tensor)) {
            printf("stale:%s ", tensor->name);
        }
    }
};

static void follow(const fused_step & step, memory & state) {
    const auto address = [](const fused_step::operand & operand) { return *(const void * const *) operand.pointer; };

    // blocks run in any order, so an input must survive the step's own writes
    for (const bool after : {false, true}) {
        for (const fused_step::operand & operand : step.operands) {
            if (!operand.written && !(after && operand.sharer)) {
                state.read(address(operand), operand.tensor);
            }
        }
        for (const fused_step::operand & operand : step.operands) {
            if (operand.written) {
                state.write(address(operand), ggml_nbytes(operand.tensor), operand.tensor);
            }
        }
    }
}

ggml_status ggml_graph_compute(ggml_cgraph * cgraph, ggml_cplan *) {
    static step_cache cache;

    for (int i = 0; getenv("FOLDS") && i < cgraph->n_nodes; ++i) {
        if (ggml_tensor * root = cgraph->nodes[i]->view_src; root && strncmp(root->name, "cache_s_", 8) == 0) {
            root->op_params[STATE_FOLD_PARAM] = root->ne[1]/(1 + atoi(getenv("SNAPSHOTS")));
        }
    }

    step_cache::entry & cached = cache.find(cgraph, 0);
    if (cached.plan) {
        printf("kept ");
    } else {
        cached.plan = std::make_unique<step_plan>(cgraph, 0);
        cached.plan->bind(new char[cached.plan->scratch_size()]);
    }
    const step_plan & plan = *cached.plan;
    plan.swap_diverted();

    printf(step_folds_any(plan) ? "folded " : "");
    printf(step_caches_to_unfold(cgraph, 0, &plan).empty() ? "" : "unfold ");

    memory state;
    for (int i = 0; i < cgraph->n_nodes; ++i) {
        for (const ggml_tensor * src : cgraph->nodes[i]->src) {
            if (src && step_graph::computes(cgraph->nodes[i]) && plan.graph.index(step_root(src)) < 0) {
                state.write(step_root(src)->data, ggml_nbytes(step_root(src)), step_root(src));
            }
        }
    }

    for (int i = 0; i < cgraph->n_nodes; ++i) {
        for (const step_plan::action & action : plan.before(i)) {
            if (action.step) {
                action.step->launch(*(ggml_backend_cuda_context *) &plan, true);
                follow(*action.step, state);
            } else {
                printf(action.src ? "copy " : "zero ");
                state.write(action.dst, action.size, action.src ? state.at(action.src) : nullptr);
            }
        }

        const ggml_tensor * node = cgraph->nodes[i];
        if (step_graph::computes(node) && !plan.replaced(i)) {
            printf("%s ", ggml_op_desc(node));
            for (const ggml_tensor * src : node->src) {
                if (src && src != node) { // a cast names itself as its destination
                    state.read(src->data, src);
                }
            }
            if (!node->view_src) {
                state.write(node->data, ggml_nbytes(node), node);
            }
        }
    }

    for (int i = 0; i < cgraph->n_nodes; ++i) {
        if (cgraph->nodes[i]->flags & GGML_TENSOR_FLAG_OUTPUT) {
            state.read(cgraph->nodes[i]->data, cgraph->nodes[i]);
        }
    }
    plan.swap_diverted();
    return GGML_STATUS_SUCCESS;
}

int main(int argc, char ** argv) {
    llama_model_params model_params = llama_model_default_params();
    ggml_backend_dev_t no_devices[] = {nullptr};
    model_params.devices         = no_devices;
    model_params.use_extra_bufts = false;

    llama_context_params params = llama_context_default_params();
    params.n_ctx           = 512;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.type_k          = params.type_v = strcmp(argv[2], "q8_0") == 0 ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
    params.n_rs_seq        = getenv("SNAPSHOTS") ? atoi(getenv("SNAPSHOTS")) : 0;
    params.kv_unified      = !getenv("APART");
    params.n_seq_max       = std::any_of(argv + 3, argv + argc, [](const char * arg) { return strchr(arg, '@'); }) ? 10 : 1;

    llama_context * ctx   = llama_init_from_model(llama_model_load_from_file(argv[1], model_params), params);
    llama_batch     batch = llama_batch_init(512, 0, 1);

    int positions[10] = {};

    for (int i = 3; i < argc; ++i) {
        const int n_tokens = atoi(argv[i]);

        batch.n_tokens = 0;
        for (const char * digit = strchr(argv[i], '@') ? strchr(argv[i], '@') + 1 : "0"; *digit; ++digit) {
            for (int token = 0; token < n_tokens; ++token) {
                const int j = batch.n_tokens++;

                batch.token[j]     = 100;
                batch.pos[j]       = positions[*digit - '0']++;
                batch.n_seq_id[j]  = 1;
                batch.seq_id[j][0] = *digit - '0';
                batch.logits[j]    = token == n_tokens - 1 || params.n_rs_seq > 0;
            }
        }
        if (llama_decode(ctx, batch) != 0) {
            return 1;
        }
        printf("\n");
    }
}
