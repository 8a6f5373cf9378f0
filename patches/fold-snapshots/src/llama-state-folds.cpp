#include "llama-state-folds.h"

#include "llama-memory-recurrent.h"

#include "ggml-state-folds.h"

// The caches of the layers by their backend's function of this name, if it has one.
template <typename F>
static std::map<F, std::vector<ggml_tensor *>> caches_by(const llama_memory_recurrent & memory, const char * name) {
    std::map<F, std::vector<ggml_tensor *>> found;

    for (ggml_tensor * cache : memory.s_l) {
        if (memory.n_rs_seq == 0 || !cache || !cache->buffer) {
            continue;
        }
        ggml_backend_dev_t dev = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(cache->buffer));
        ggml_backend_reg_t reg = dev ? ggml_backend_dev_backend_reg(dev) : nullptr;

        if (void * function = reg ? ggml_backend_reg_get_proc_address(reg, name) : nullptr) {
            found[(F) function].push_back(cache);
        }
    }
    return found;
}

void llama_allow_folds(const llama_memory_recurrent & memory, const llama_hparams & hparams) {
    // a delta net has that many square states
    if (hparams.n_embd_s() != hparams.ssm_dt_rank * hparams.ssm_d_state * hparams.ssm_d_state) {
        return;
    }
    for (const auto & [allow, caches] : caches_by<ggml_backend_allow_folds_t>(memory, "ggml_backend_allow_folds")) {
        for (ggml_tensor * cache : caches) {
            allow(cache, memory.size, hparams.ssm_d_state);
        }
    }
}

void llama_unfold(const llama_memory_recurrent & memory, const uint32_t first_row, const uint32_t end_row) {
    for (const auto & [unfold, caches] : caches_by<ggml_backend_unfold_t>(memory, "ggml_backend_unfold")) {
        unfold(caches.data(), caches.size(), first_row, end_row - first_row);
    }
}
