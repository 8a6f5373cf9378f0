// Writes a tiny model of every architecture that upstream's test-llama-archs knows, so a new pin brings its
// own. Upstream's are in F32 with gains near 0, and would never reach a fused step.
//
//   tiny_models_harness FOLDER ARCHITECTURES JOBS
//
// ARCHITECTURES is a regular expression. Each gets NAME.q8.gguf and NAME.bf16.gguf, with a plain softmax router and
// only the biases that it needs, and NAME.q4.gguf, with every bias. A line "NAME: WHY" is printed for a model that
// cannot be made.

// clang-format off
#define main upstream_main
#include "test-llama-archs.cpp"
#undef main
// clang-format on

#include "llama-hparams.h"

#include <sys/wait.h>
#include <unistd.h>

#include <map>
#include <set>

const std::vector<std::pair<std::string, ggml_tensor *>> & llama_internal_get_tensor_map(const llama_model * model);

struct recipe {
    llm_arch    arch;
    bool        experts;
    std::string types;
    bool        plain = types != "q4";

    std::string name() const { return std::string(llama_arch_name(arch)) + (experts ? "+experts." : ".") + types; }
};

static std::string errors;

static bool matches(const std::string & text, const char * pattern) {
    static std::map<const char *, std::regex> compiled;

    if (!compiled.count(pattern)) {
        compiled[pattern] = pattern;
    }
    return std::regex_search(text, compiled[pattern]);
}

static llama_model_params on_the_cpu() {
    static ggml_backend_dev_t none[] = { nullptr };

    llama_model_params params = llama_model_default_params();
    params.devices            = none;
    params.use_extra_bufts    = false;
    params.progress_callback  = silent_model_load_progress;
    return params;
}

static gguf_context_ptr metadata_of(const recipe & r) {
    gguf_context_ptr meta = get_gguf_ctx(r.arch, r.experts);

    const std::string arch = llama_arch_name(r.arch);
    const auto        key  = [&](llm_kv kv) { return llama_arch_kv_name(r.arch, kv); };

    // the fixture uses all of its two experts, which would hide a wrong choice
    if (r.experts && r.arch != LLM_ARCH_BEAM && gguf_find_key(meta.get(), key(LLM_KV_EXPERT_GROUP_COUNT).c_str()) < 0) {
        gguf_set_val_u32(meta.get(), key(LLM_KV_EXPERT_COUNT).c_str(), 4);
    }
    // as in the released Mamba-1 models; CUDA has no scan for the fixture's size
    if (r.arch == LLM_ARCH_MAMBA || r.arch == LLM_ARCH_JAMBA) {
        gguf_set_val_u32(meta.get(), key(LLM_KV_SSM_STATE_SIZE).c_str(), 16);
    }
    if (r.plain && r.arch != LLM_ARCH_DBRX) {
        gguf_remove_key(meta.get(), key(LLM_KV_ATTENTION_CLAMP_KQV).c_str());
    }
    if (r.plain && r.experts && !matches(arch, "^deepseek4")) {
        gguf_set_val_u32(meta.get(), key(LLM_KV_EXPERT_GATING_FUNC).c_str(), LLAMA_EXPERT_GATING_FUNC_TYPE_SOFTMAX);
        gguf_set_val_bool(meta.get(), key(LLM_KV_EXPERT_WEIGHTS_NORM).c_str(), true);
    }
    return meta;
}

static bool is_optional(const recipe & r, const std::string & name) {
    return matches(name, "\\.scale|input_scale|cache.*_scale\\.|_scale\\..*cache") ||
           (r.plain && !matches(name, "ssm_") && matches(name, "\\.bias|exp_probs_b"));
}

static ggml_type type_of(const recipe & r, const ggml_tensor * t) {
    const bool is_matrix = t->type == GGML_TYPE_F32 && t->ne[1] > 1 && t->ne[0] % 32 == 0 &&
                           matches(t->name, "\\.weight") &&
                           !matches(t->name, "norm|conv|gate_inp|pos|ape|rel|token_types|hc_");

    // these architectures multiply other matrices element by element
    const bool is_multiplied = !matches(llama_arch_name(r.arch), "^(deepseek41|metis16|inkling2)") ||
                               matches(t->name, "(attn_(q|k|v|output|qkv|q_a|q_b)|ssm_(in|out)|^output|"
                                                "ffn_(up|down|gate|gate_up)(_exps|_shexp)?)\\.weight");
    if (!is_matrix || !is_multiplied) {
        return t->type;
    }
    if (r.plain) {
        return r.types == "q8" ? GGML_TYPE_Q8_0 : GGML_TYPE_BF16;
    }
    return t->ne[0] % 256 != 0                     ? GGML_TYPE_Q4_0 :
           matches(t->name, "attn_v|down|^output") ? GGML_TYPE_Q6_K :
                                                     GGML_TYPE_Q4_K;
}

// Values of the size that real models have: gains near 1, and products that keep the size of their input.
static void fill(const recipe & r, const ggml_tensor * from, ggml_tensor * to) {
    if (from->type != GGML_TYPE_F32) {
        memcpy(to->data, from->data, ggml_nbytes(from));
        return;
    }

    const bool is_gain = matches(from->name, "norm.*\\.weight");
    const bool is_small =
        matches(llama_arch_name(r.arch), "^gemma") && matches(from->name, "q_norm");  // KQ is not scaled
    const float factor = to->type != from->type ? 10.0f / sqrtf(from->ne[0]) : is_small ? 0.1f : 1.0f;

    std::vector<float> values((float *) from->data, (float *) from->data + ggml_nelements(from));
    for (float & value : values) {
        value = factor * (is_gain ? 1.0f + 3.0f * value : value);
    }
    ggml_quantize_chunk(to->type, values.data(), to->data, 0, ggml_nrows(to), to->ne[0], nullptr);
}

static bool write_model(const recipe & r, const std::string & path) {
    const gguf_context_ptr meta   = metadata_of(r);
    tensor_data_params     values = { 1, 0.1f };

    const llama_model_ptr source(llama_model_init_from_user(meta.get(), set_tensor_data, &values, on_the_cpu()));
    if (!source) {
        return false;
    }

    const auto & tensors = llama_internal_get_tensor_map(source.get());

    size_t size = 0;
    for (const auto & [name, t] : tensors) {
        size += ggml_nbytes_pad(t) + ggml_tensor_overhead();
    }

    const ggml_context_ptr ctx(ggml_init({ size, nullptr, false }));

    std::map<std::string, ggml_tensor *> made;
    for (const auto & [name, t] : tensors) {
        if (!made.count(name)) {
            made[name] = ggml_set_name(ggml_new_tensor(ctx.get(), type_of(r, t), GGML_MAX_DIMS, t->ne), name.c_str());
            fill(r, t, made[name]);
        }
    }

    // Optional tensors are left out until the loader asks for them.
    const std::regex layer("^blk\\.[0-9]+\\.");

    for (std::set<std::string> needed;;) {
        const gguf_context_ptr file(gguf_init_empty());
        gguf_set_kv(file.get(), meta.get());
        for (const auto & [name, t] : made) {
            if (!is_optional(r, name) || needed.count(std::regex_replace(name, layer, ""))) {
                gguf_add_tensor(file.get(), t);
            }
        }
        gguf_write_to_file(file.get(), path.c_str(), false);

        errors.clear();
        if (llama_model_ptr(llama_model_load_from_file(path.c_str(), on_the_cpu()))) {
            return true;
        }

        std::smatch missing;
        if (!std::regex_search(errors, missing, std::regex("tensor '([^']+)'")) ||
            !needed.insert(std::regex_replace(missing.str(1), layer, "")).second) {
            return false;
        }
    }
}

// The others are drafters that need a target, or take their whole input at once.
static bool decodes_alone(const llm_arch arch) {
    return arch_supported(arch) &&
           !matches(llama_arch_name(arch), "^(eagle3|dflash|gemma4.assistant|t5|dream|llada|llada-moe|rnd1)$");
}

int main(int, char ** argv) {
    llama_log_set(
        [](ggml_log_level level, const char * text, void *) { errors += level == GGML_LOG_LEVEL_ERROR ? text : ""; },
        nullptr);
    init_normal_pool(1, 0.1f);

    // llama.cpp aborts on some, so each has a process
    std::map<pid_t, std::string> running;

    const auto path_of  = [&](const std::string & name) { return std::string(argv[1]) + "/" + name + ".gguf"; };
    const auto wait_for = [&](const size_t most) {
        while (running.size() > most) {
            int               status;
            const std::string name = running.extract(wait(&status)).mapped();
            if (status != 0) {
                unlink(path_of(name).c_str());
            }
            if (WIFSIGNALED(status)) {
                dprintf(STDOUT_FILENO, "%s: signal %d\n", name.c_str(), WTERMSIG(status));
            }
        }
    };

    for (const llm_arch arch : llama_arch_all()) {
        if (!decodes_alone(arch) || !std::regex_match(llama_arch_name(arch), std::regex(argv[2]))) {
            continue;
        }
        for (const recipe r : { recipe{ arch, false, "q8" },
                                { arch, false, "q4" },
                                { arch, false, "bf16" },
                                { arch, true, "q8" },
                                { arch, true, "q4" },
                                { arch, true, "bf16" } }) {
            if (r.experts ? !moe_implemented(arch) : moe_mandatory(arch)) {
                continue;
            }
            wait_for(atoi(argv[3]) - 1);

            const pid_t pid = fork();
            if (pid == 0) {
                ggml_backend_load_all();

                const bool written = write_model(r, path_of(r.name()));
                if (!written) {
                    dprintf(STDOUT_FILENO, "%s: %s\n", r.name().c_str(), errors.substr(0, errors.find('\n')).c_str());
                }
                _exit(!written);
            }
            running[pid] = r.name();
        }
    }
    wait_for(0);
}
