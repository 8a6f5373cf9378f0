// Runs models through the kinds of step that a server takes, and keeps the logits.
//
//   logits_harness FOLDER PLACEMENT MODEL...
//
// PLACEMENT is cpu, gpu, half (of the layers) or host-experts. FOLDER gets a file MODEL.SCENARIO for each scenario that
// a model can run: the length of a row as a float, then the rows. A model's name is printed before it is loaded.
// TOKEN_SEED chooses other tokens.

#include "llama-cpp.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <string>
#include <vector>

struct scenario {
    const char *     name;
    std::vector<int> steps;  // the tokens of each sequence; a negative step takes as many back

    int       sequences = 1;
    bool      unified   = true;
    ggml_type cache     = GGML_TYPE_F16;
    int       snapshots = 0;  // of a recurrent state, as MTP asks for

    const char * members = "";  // a word for each step with its sequences in their order, if not all
};

// The third step of a size replays a CUDA graph. The fixtures have windows of 32 tokens.
static const scenario SCENARIOS[] = {
    { "one", { 30, 1, 1, 1, 1, 1 } },
    { "drafts", { 2, 1, 4, 4, 4, 3 } },
    { "slots", { 5, 1, 1, 1, 2 }, 2 },
    { "streams", { 5, 1, 1, 1 }, 3, false },
    { "rollback", { 5, 4, -2, 1, 4, -3, 4, -1, 1 }, 1, true, GGML_TYPE_F16, 3 },
    { "verifications", { 3, 8, -5, 4, -1, 4, 4, 6, -2, 2 }, 2, true, GGML_TYPE_F16, 7 },
    // sequences come, pause and change places, and recurrent states change their cells with them
    { "traffic", { 3, 1, 1, 1, 1, 1, 2, 1 }, 4, true, GGML_TYPE_F16, 0, "012 012 012 012 120 312 01 2013" },
    { "batches", { 8, 8, 8, 17, 64, 130 } },
    { "crowd", { 2, 1, 1, 1 }, 12 },
    { "quantised", { 5, 1, 1, 1, 2, 4 }, 1, true, GGML_TYPE_Q8_0 },  // last, since upstream aborts on it for some
};

// Empty if the model cannot do it.
static std::vector<float> logits_of(llama_model * model, const scenario & s) {
    constexpr int N_BATCH = 256;

    llama_context_params params = llama_context_default_params();
    params.n_ctx                = s.unified ? 512 : 512 * s.sequences;
    params.n_batch = params.n_ubatch = N_BATCH;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = s.cache;
    params.n_seq_max              = s.sequences;
    params.n_rs_seq               = s.snapshots;
    params.kv_unified             = s.unified;
    params.flash_attn_type        = LLAMA_FLASH_ATTN_TYPE_ENABLED;

    const llama_context_ptr ctx(llama_init_from_model(model, params));
    if (!ctx) {
        return {};
    }

    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));

    static llama_batch batch = llama_batch_init(N_BATCH, 0, 1);

    std::mt19937       random(getenv("TOKEN_SEED") ? atoi(getenv("TOKEN_SEED")) : 7);
    std::vector<float> rows = { float(n_vocab) };

    std::vector<int>   positions(s.sequences);
    std::istringstream words(s.members);

    for (const int step : s.steps) {
        std::string members;
        const int   n_members = words >> members ? members.size() : s.sequences;

        batch.n_tokens = 0;
        for (int member = 0; member < n_members; ++member) {
            const int sequence = members.empty() ? member : members[member] - '0';
            int &     position = positions[sequence];

            if (step < 0 && !llama_memory_seq_rm(llama_get_memory(ctx.get()), sequence, position + step, -1)) {
                return {};
            }
            for (int i = 0; i < step; ++i) {
                const int j        = batch.n_tokens++;
                batch.token[j]     = random() % std::min(n_vocab, 128);
                batch.pos[j]       = position + i;
                batch.n_seq_id[j]  = 1;
                batch.seq_id[j][0] = sequence;
                batch.logits[j]    = step <= 4 || (step - 1 - i) % 16 == 0;
            }
            position += step;
        }

        if (step > 0 && llama_decode(ctx.get(), batch) != 0) {
            return {};
        }
        for (int j = 0; j < batch.n_tokens; ++j) {
            const float * row = batch.logits[j] ? llama_get_logits_ith(ctx.get(), j) : nullptr;
            if (row) {
                rows.insert(rows.end(), row, row + n_vocab);
            }
        }
    }
    return rows.size() > 1 ? rows : std::vector<float>();
}

static llama_model_ptr load(const char * path, const std::string & placement) {
    static ggml_backend_dev_t                     none[]    = { nullptr };
    static const llama_model_tensor_buft_override experts[] = { { "_exps", ggml_backend_cpu_buffer_type() }, {} };

    llama_model_params params    = llama_model_default_params();
    params.use_extra_bufts       = false;
    params.devices               = placement == "cpu" ? none : nullptr;
    params.tensor_buft_overrides = placement == "host-experts" ? experts : nullptr;

    llama_model_ptr model(llama_model_load_from_file(path, params));
    if (model && placement == "half") {
        params.n_gpu_layers = 1 + llama_model_n_layer(model.get()) / 2;  // the output counts as one
        model.reset(llama_model_load_from_file(path, params));
    }
    return model;
}

int main(int argc, char ** argv) {
    llama_log_set([](ggml_log_level level, const char * text,
                     void *) { fputs(level == GGML_LOG_LEVEL_ERROR ? text : "", stderr); },
                  nullptr);
    ggml_backend_load_all();

    const std::string placement = argv[2];
    if (placement != "cpu" && !ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) &&
        !ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU)) {
        fputs("there is no GPU\n", stderr);
        return 1;
    }

    for (int i = 3; i < argc; ++i) {
        const std::string name = std::filesystem::path(argv[i]).stem();
        puts(name.c_str());
        fflush(stdout);

        const llama_model_ptr model = load(argv[i], placement);
        for (const scenario & s : SCENARIOS) {
            const std::vector<float> rows = model ? logits_of(model.get(), s) : std::vector<float>();
            if (!rows.empty()) {
                std::ofstream(std::string(argv[1]) + "/" + name + "." + s.name, std::ios::binary)
                    .write((const char *) rows.data(), rows.size() * sizeof(float));
            }
        }
    }
}
