#include "llama-kv-pad.h"

#include "llama-batch.h"
#include "llama-impl.h"

#include "ggml-fattn-hint.h"

#include <cstdlib>

static constexpr uint32_t LLAMA_KV_PAD_CUDA = 4096;
static constexpr uint32_t LLAMA_KV_PAD_MAX  = 1u << 20;

// Less than for one token, since the backend chooses a draft's kernel by the padded length, and not each skips the tail.
static constexpr uint32_t LLAMA_KV_PAD_DRAFT    = 1024;
static constexpr uint32_t LLAMA_KV_DRAFT_TOKENS = 8; // of a sequence

// 0 if the variable does not ask for a usable step
static uint32_t llama_kv_pad_from_env() {
    const char * text = getenv("LLAMA_KV_PAD_MIN");
    if (text == nullptr) {
        return 0;
    }

    char * end = nullptr;
    const long long value = strtoll(text, &end, 10);

    if (*end != '\0' || value <= 0) {
        LLAMA_LOG_WARN("%s: ignoring LLAMA_KV_PAD_MIN='%s': expected a positive number of tokens\n", __func__, text);
        return 0;
    }

    if (value > LLAMA_KV_PAD_MAX) {
        LLAMA_LOG_WARN("%s: LLAMA_KV_PAD_MIN='%s' is too large, using %u\n", __func__, text, LLAMA_KV_PAD_MAX);
        return LLAMA_KV_PAD_MAX;
    }

    const uint32_t step = llama_kv_pad((uint32_t) value, LLAMA_KV_PAD_BASE);
    if (step != value) {
        LLAMA_LOG_WARN("%s: LLAMA_KV_PAD_MIN='%s' is not a multiple of %u, using %u\n", __func__, text, LLAMA_KV_PAD_BASE, step);
    }

    return step;
}

static uint32_t llama_kv_pad_requested() {
    static const uint32_t requested = llama_kv_pad_from_env();

    return requested;
}

uint32_t llama_kv_pad_step(bool is_free) {
    const uint32_t requested = llama_kv_pad_requested();

    const uint32_t step = requested ? requested : is_free ? LLAMA_KV_PAD_CUDA : LLAMA_KV_PAD_BASE;

    LLAMA_LOG_INFO("%s: LLAMA_KV_PAD_MIN = %u (%s)\n", __func__, step,
            requested ? "from the environment" : is_free ? "default on CUDA" : "default");

    return step;
}

bool llama_kv_pad_hints(uint32_t step, bool is_free) {
    return step > LLAMA_KV_PAD_BASE || (is_free && !llama_kv_pad_requested());
}

uint32_t llama_kv_pad_step_for(const llama_ubatch & ubatch, uint32_t step) {
    if (llama_kv_pad_requested() || ubatch.n_tokens <= ubatch.n_seqs_unq) {
        return step;
    }

    return ubatch.n_tokens <= LLAMA_KV_DRAFT_TOKENS*ubatch.n_seqs_unq ? std::min(step, LLAMA_KV_PAD_DRAFT) : LLAMA_KV_PAD_BASE;
}

bool llama_kv_pad_is_free(ggml_backend_dev_t dev, ggml_type type_k, ggml_type type_v, int64_t head_k, int64_t head_v) {
    ggml_backend_reg_t reg = dev ? ggml_backend_dev_backend_reg(dev) : nullptr;

    const auto skips_tail = reg ? (ggml_backend_fattn_skips_tail_t) ggml_backend_reg_get_proc_address(reg, "ggml_backend_fattn_skips_tail") : nullptr;

    return skips_tail && skips_tail(dev, type_k, type_v, head_k, head_v);
}
