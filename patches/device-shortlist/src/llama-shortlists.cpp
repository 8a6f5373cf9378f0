#include "llama-shortlists.h"

#include "llama-context.h"
#include "llama-model.h"

#include <algorithm>
#include <cmath>

static void shortlist_on_host(ggml_backend_t, const float * logits, int32_t n_vocab, int32_t n_rows, float * copy,
                              ggml_shortlist * lists) {
    std::copy_n(logits, (int64_t) n_vocab * n_rows, copy);

    for (ggml_shortlist * list = lists; list < lists + n_rows; ++list, logits += n_vocab) {
        std::vector<ggml_shortlist_token> all;
        for (int32_t id = 0; id < n_vocab; ++id) {
            if (!std::isnan(logits[id])) {
                all.push_back({ id, logits[id] });
            }
        }

        const auto above = [](const auto & a, const auto & b) { return a.logit > b.logit; };

        list->n =
            std::partial_sort_copy(all.begin(), all.end(), list->tokens, list->tokens + GGML_SHORTLIST_MIN, above) -
            list->tokens;
    }
}

const char * llama_shortlists::init(ggml_backend_t output_backend, bool on_host, int32_t n_vocab, int32_t n_rows) {
    ggml_backend_dev_t dev = ggml_backend_get_device(output_backend);
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(dev);

    ggml_backend_buffer_type_t buft      = ggml_backend_dev_buffer_type(dev);
    ggml_backend_buffer_type_t buft_host = ggml_backend_dev_host_buffer_type(dev);

    shortlist =
        reg ? (ggml_backend_shortlist_t) ggml_backend_reg_get_proc_address(reg, "ggml_backend_shortlist") : nullptr;

    if (ggml_backend_dev_type(dev) == GGML_BACKEND_DEVICE_TYPE_CPU) {
        if (!on_host) {
            return "the output layer is not on a GPU";
        }
        shortlist = shortlist_on_host;
        buft_host = buft;
    }
    if (!shortlist || !buft_host) {
        return "the backend has no kernels for it";
    }

    // a backend may fall back to another type
    buf_lists.reset(ggml_backend_buft_alloc_buffer(buft_host, n_rows * sizeof(ggml_shortlist)));
    if (!buf_lists || ggml_backend_buffer_get_type(buf_lists.get()) != buft_host) {
        return "host memory cannot be pinned";
    }

    const ggml_context_ptr ctx(ggml_init({ ggml_tensor_overhead(), nullptr, /*no_alloc =*/true }));

    aside = *ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, n_vocab, n_rows);

    buf_aside.reset(ggml_backend_buft_alloc_buffer(buft, ggml_nbytes(&aside)));
    if (!buf_aside) {
        return "the GPU has no memory for it";
    }
    ggml_backend_tensor_alloc(buf_aside.get(), &aside, ggml_backend_buffer_get_base(buf_aside.get()));

    LLAMA_LOG_INFO("llama_shortlists: %10s buffer size = %8.2f MiB\n", ggml_backend_buft_name(buft),
                   ggml_nbytes(&aside) / 1024.0 / 1024.0);

    lists   = (ggml_shortlist *) ggml_backend_buffer_get_base(buf_lists.get());
    backend = output_backend;

    return nullptr;
}

void llama_shortlists::clear() {
    if (n_kept > 0) {
        LLAMA_LOG_DEBUG("llama_shortlists: fetched %d of %d rows\n", n_fetched, n_kept);
    }

    n_pause   = 4 * n_fetched > 3 * n_kept ? N_PAUSE : std::max(n_pause - 1, 0);
    n_kept    = 0;
    n_fetched = 0;

    places.clear();
}

bool llama_shortlists::keep(ggml_backend_t source, const ggml_tensor * logits, int64_t first, int64_t n) {
    if (source != backend || n_pause > 0 || n_kept + n > aside.ne[1] || logits->type != GGML_TYPE_F32 ||
        logits->ne[0] != aside.ne[0] || ggml_nrows(logits) < n || !ggml_is_contiguous(logits)) {
        return false;
    }

    shortlist(backend, (const float *) logits->data, aside.ne[0], n, (float *) aside.data + n_kept * aside.ne[0],
              lists + n_kept);

    places.resize(first, -1);
    for (int64_t i = 0; i < n; ++i) {
        places.push_back(n_kept++);
    }

    return true;
}

bool llama_shortlists::swap(size_t i, size_t j) {
    places.resize(std::max({ places.size(), i + 1, j + 1 }), -1);
    std::swap(places[i], places[j]);

    return is_kept(i) && is_kept(j);
}

size_t llama_shortlists::peek(const ggml_shortlist * list, float * host, size_t n_max) const {
    const size_t n = std::min<size_t>(aside.ne[0], n_max);

    ggml_backend_tensor_get(&aside, host, (list - lists) * aside.nb[1], n * sizeof(float));

    return n;
}

void llama_shortlists::fetch(float * host, size_t first, size_t n) {
    for (size_t i = first; i < first + n; ++i) {
        if (is_kept(i)) {
            ggml_backend_tensor_get(&aside, host + i * aside.ne[0], places[i] * aside.nb[1], aside.nb[1]);
            places[i] = -1;
            n_fetched++;
        }
    }
}

const char * llama_context::shortlists_init(bool on_host) {
    if (cparams.embeddings || model.vocab.n_tokens() == 0) {
        return "this context puts out embeddings";
    }

    synchronize();
    get_logits();

    // Room for three drafts in every sequence, but well within the margin that fitting a model leaves. A larger batch
    // sends its logits to the host.
    const uint32_t n_fit  = (128u << 20) / sizeof(float) / model.vocab.n_tokens();
    const uint32_t n_rows = std::min({ cparams.n_outputs_max, std::max(32u, 4 * cparams.n_seq_max), n_fit });

    ggml_backend_t backend = backend_from_dev(model.dev_output());

    shortlists = {};

    return shortlists.init(backend ? backend : backend_cpu, on_host, model.vocab.n_tokens(), n_rows);
}

const ggml_shortlist * llama_context::get_shortlist_ith(int32_t i) {
    output_reorder();

    const int64_t row = i < 0 ? (int64_t) n_outputs + i : (size_t) i < output_ids.size() ? output_ids[i] : -1;

    return row >= 0 && !get_sampled_logits_ith(i) ? shortlists.get(row) : nullptr;
}

const char * llama_shortlists_init(llama_context * ctx, bool on_host) {
    return ctx->shortlists_init(on_host);
}

const ggml_shortlist * llama_get_shortlist_ith(llama_context * ctx, int32_t i) {
    return ctx->get_shortlist_ith(i);
}
