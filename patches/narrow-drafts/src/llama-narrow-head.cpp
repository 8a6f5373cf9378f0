#include "llama-narrow-head.h"

#include "llama-context.h"
#include "llama-model.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

static constexpr int64_t NARROWING = 8;

// with half as many, about 3% of the drafted tokens of code differ from those of the whole matrix
static constexpr int64_t N_ROWS_MIN = 12288;

static constexpr int64_t N_ROWS_PER_SEQ = 6144;

// for each sequence and draft; more only displace better ones
static constexpr int32_t N_ADMITTED = 250;

// a token of the text itself may come again long after it was last likely
static constexpr uint8_t N_LIVES_OF_TEXT = 8;

// The debt grows while more than 1 place in 32 is a miss. The first few misses of a text are what fills the cache.
static constexpr int32_t MISS_COST    = 32;
static constexpr int32_t DEBT_ALLOWED = 3 * MISS_COST;
static constexpr int32_t DEBT_MAX     = 5 * MISS_COST;

// a refill keeps the device waiting, so it is rare once it has failed to stop the misses
static constexpr int32_t N_BETWEEN_REFILLS = 32;

// A change builds the draft's graphs anew, so it comes only after so many drafts in a row that would have gained by it.
static constexpr int32_t N_BEFORE_WIDENING  = 4;
static constexpr int32_t N_BEFORE_NARROWING = 32;

const char * llama_narrow_head::init(ggml_backend_t output_backend, const ggml_tensor * logits, size_t size_max) {
    backend = output_backend;

    ggml_backend_dev_t dev = ggml_backend_get_device(backend);
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(dev);

    copy = reg ? (ggml_backend_copy_t) ggml_backend_reg_get_proc_address(reg, "ggml_backend_copy") : nullptr;
    if (!copy) {
        return "the backend has no kernels for it";
    }

    whole = logits->op == GGML_OP_MUL_MAT ? logits->src[0] : nullptr;
    if (!whole || !whole->buffer || ggml_backend_buffer_get_type(whole->buffer) != ggml_backend_dev_buffer_type(dev) ||
        !ggml_is_matrix(whole) || !ggml_is_contiguous(whole)) {
        return "the logits are more than a product on the GPU";
    }

    const int64_t n_rows = std::max(whole->ne[1] / NARROWING / 256 * 256, N_ROWS_MIN);
    if (4 * n_rows > whole->ne[1]) {
        return "the vocabulary is small";
    }
    if (n_rows * whole->nb[1] > size_max) {
        return "its copy of the rows would add over 2% to the weights";
    }

    tensors.reset(ggml_init({ 2 * ggml_tensor_overhead(), nullptr, /*no_alloc =*/true }));

    matrix = ggml_set_name(ggml_new_tensor_2d(tensors.get(), whole->type, whole->ne[0], n_rows), "narrow_head");
    ids    = ggml_set_name(ggml_new_tensor_1d(tensors.get(), GGML_TYPE_I32, n_rows), "narrow_head_ids");

    buf_device.reset(ggml_backend_alloc_ctx_tensors(tensors.get(), backend));
    ids_host = (llama_token *) llama_allocate(buf_host, ggml_backend_dev_host_buffer_type(dev),
                                              ggml_nbytes(ids) + whole->ne[1] * sizeof(float));
    if (!buf_device || !ids_host) {
        return "there is no memory for it";
    }

    logits_host = (float *) (ids_host + n_rows);

    likely.resize(whole->ne[1]);
    copies.resize(n_rows);

    // no graph writes it
    ggml_backend_buffer_set_usage(buf_device.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    LLAMA_LOG_INFO("llama_narrow_head: %10s buffer size = %8.2f MiB\n", ggml_backend_buffer_name(buf_device.get()),
                   ggml_backend_buffer_get_size(buf_device.get()) / 1024.0 / 1024.0);

    reset();

    return nullptr;
}

void llama_narrow_head::reset() {
    const int64_t n_rows = matrix->ne[1];

    std::iota(ids_host, ids_host + n_rows, 0);

    lives.assign(whole->ne[1], 0);
    std::fill_n(lives.begin(), n_rows, 1);

    stale.clear();
    was_reset = true;
    hand      = n_rows;
    n_against = debt = n_to_wait = 0;
}

bool llama_narrow_head::has_room(int32_t n_seqs) const {
    return n_seqs * N_ROWS_PER_SEQ <= matrix->ne[1];
}

bool llama_narrow_head::keeps_missing() const {
    return debt > DEBT_ALLOWED;
}

bool llama_narrow_head::admit(llama_token token, uint8_t if_new, uint8_t if_present) {
    if (!lacks(token)) {
        if ((size_t) token < lives.size()) {
            lives[token] = std::max(lives[token], if_present);
        }
        return false;
    }

    const int64_t n_rows = matrix->ne[1];

    do {
        hand = (hand > n_rows / 8 ? hand : n_rows) - 1;
    } while (--lives[ids_host[hand]] > 0);

    ids_host[hand] = token;
    lives[token]   = if_new;

    stale.push_back(hand);

    return true;
}

void llama_narrow_head::admit_text(const llama_token * text, size_t n_tokens) {
    const size_t n_share = was_reset ? matrix->ne[1] : N_ROWS_PER_SEQ;

    for (size_t i = n_tokens, n_left = n_share / 2; i-- > 0 && n_left > 0;) {
        n_left -= admit(text[i], N_LIVES_OF_TEXT, N_LIVES_OF_TEXT);
    }
}

// Far down a row of logits are the frequent tokens of the text's language, whatever their ids. Of the likeliest
// `n_share`, this spares those that have a row, and admits the first two fifths.
void llama_narrow_head::refill(const float * logits, size_t n_logits, int32_t n_seqs) {
    const size_t n_share = matrix->ne[1] / n_seqs;
    const size_t n_vocab = std::min(n_logits, lives.size());
    const size_t stride  = n_vocab / 2048 | 1;

    // a sample tells the logit at a rank well enough
    std::vector<float> sample;
    for (size_t id = 0; id < n_vocab; id += stride) {
        sample.push_back(std::isnan(logits[id]) ? -INFINITY : logits[id]);
    }

    const auto logit_at = [&](size_t rank) {
        const auto at = sample.begin() + std::min(rank / stride, sample.size() - 1);
        std::nth_element(sample.begin(), at, sample.end(), std::greater<>());
        return *at;
    };

    const float spared   = logit_at(n_share);
    const float admitted = logit_at(n_share * 2 / 5);

    // without branches, which could not be predicted
    size_t n_likely = 0;
    for (size_t id = 0; id < n_vocab; ++id) {
        likely[n_likely] = id;
        n_likely += logits[id] > spared;
    }

    size_t n_new = 0;
    for (size_t i = 0; i < n_likely; ++i) {
        const llama_token id = likely[i];

        lives[id] += lives[id] == 1;
        likely[n_new] = id;
        n_new += (lives[id] == 0) & (logits[id] > admitted);
    }

    for (size_t i = 0; i < n_new; ++i) {
        admit(likely[i], 1, 2);
    }

    LLAMA_LOG_DEBUG("llama_narrow_head: refilled %zu rows\n", n_new);
}

void llama_narrow_head::learn(const llama_shortlists & shortlists, int32_t n_seqs) {
    if (!has_room(n_seqs)) {
        return;
    }

    const auto [first, last] = shortlists.all();

    const auto is_miss = [&](const ggml_shortlist & list) { return list.n > 0 && lacks(list.tokens[0].id); };

    n_to_wait = is_forced || keeps_missing() ? std::max(n_to_wait - 1, 0) : 0;

    if (const ggml_shortlist * missed = std::find_if(first, last, is_miss); missed != last) {
        // The rows after a miss follow a wrong token, and often miss too, at no loss. So one in four counts at most.
        debt += MISS_COST * std::min(std::count_if(missed, last, is_miss), (last - first + 3) / 4);

        if (n_to_wait == 0) {
            refill(logits_host, shortlists.peek(missed, logits_host, lives.size()), n_seqs);
            n_to_wait = N_BETWEEN_REFILLS;
        }
    }

    debt = std::clamp<int32_t>(debt - (last - first), 0, DEBT_MAX);

    // the likeliest of each list first
    int32_t n_left = n_seqs * N_ADMITTED;
    for (int32_t rank = 0; rank < GGML_SHORTLIST_MIN && n_left > 0; ++rank) {
        for (const ggml_shortlist * list = first; list != last; ++list) {
            n_left -= rank < list->n && admit(list->tokens[rank].id, 1, 2);
        }
    }
}

void llama_narrow_head::flush() {
    const size_t row_size = matrix->nb[1];

    if (std::exchange(was_reset, false)) {
        // in parts, since each copy gets only so many threads
        copies.assign(1, { ids->data, ids_host, ggml_nbytes(ids) });
        for (size_t at = 0; at < ggml_nbytes(matrix); at += 256 * row_size) {
            copies.push_back({ (char *) matrix->data + at, (const char *) whole->data + at, 256 * row_size });
        }
        copy(backend, copies.data(), copies.size());
    }

    if (stale.empty()) {
        return;
    }

    copies.clear();
    for (const int64_t row : stale) {
        copies.push_back({ (char *) matrix->data + row * row_size,
                           (const char *) whole->data + ids_host[row] * row_size, row_size });
    }

    const auto [first, last] = std::minmax_element(stale.begin(), stale.end());
    copies.push_back(
        { (llama_token *) ids->data + *first, ids_host + *first, (*last + 1 - *first) * sizeof(*ids_host) });

    copy(backend, copies.data(), copies.size());

    stale.clear();
}

bool llama_narrow_head::choose(bool has_candidates, int32_t n_seqs) {
    // the first draft of a request has no shortlists to go by
    const bool is_better = (has_candidates || was_reset) && has_room(n_seqs) && (is_forced || !keeps_missing());

    n_against = is_better == in_use ? 0 : n_against + 1;
    if (n_against < (was_reset ? 1 : in_use ? N_BEFORE_WIDENING : N_BEFORE_NARROWING)) {
        return false;
    }

    LLAMA_LOG_DEBUG("llama_narrow_head: in use = %d\n", is_better);

    in_use    = is_better;
    n_against = 0;

    return true;
}

void llama_narrow_head::amend(llm_graph_result & res) const {
    ggml_context * ctx = res.get_ctx();
    ggml_cgraph *  gf  = res.get_gf();
    ggml_tensor *  few = res.get_logits();

    // no other node may read the logits
    if (!in_use || ggml_graph_node(gf, -1) != few || few->op != GGML_OP_MUL_MAT || few->src[0] != whole) {
        return;
    }

    const int64_t n_vocab   = whole->ne[1];
    const int64_t n_rows    = matrix->ne[1];
    const int64_t n_outputs = few->ne[1];

    ggml_build_forward_expand(gf, matrix);

    few->src[0] = matrix;
    few->ne[0]  = n_rows;
    few->nb[1]  = n_rows * few->nb[0];
    few->nb[2] = few->nb[3] = n_outputs * few->nb[1];

    ggml_tensor * all = ggml_fill(ctx, ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 1, n_vocab, n_outputs), -INFINITY);

    all = ggml_set_rows(ctx, all, ggml_reshape_3d(ctx, few, 1, n_rows, n_outputs), ids);

    res.t_logits = ggml_reshape_2d(ctx, all, n_vocab, n_outputs);
    ggml_set_output(res.t_logits);
    ggml_build_forward_expand(gf, res.t_logits);
}

const char * llama_context::narrow_init(const llama_model & model_tgt) {
    sched_reserve();
    synchronize();

    const uint32_t n_seqs = cparams.n_seq_max;

    graph_reserve(n_seqs, n_seqs, n_seqs, memory->init_full().get(), /*split_only =*/true);

    ggml_tensor * t_logits = gf_res_reserve->get_logits();

    const size_t weights = model.size() + (&model_tgt == &model ? 0 : model_tgt.size());

    narrow = std::make_unique<llama_narrow_head>();

    const char * obstacle = narrow->init(ggml_backend_sched_get_tensor_backend(sched.get(), t_logits), t_logits,
                                         std::max<size_t>(weights / 50, 16 << 20));
    if (obstacle) {
        narrow.reset();
    }

    return obstacle;
}

void llama_context::narrow_update(llama_context & tgt, const llama_token * last, int32_t n_seqs) {
    tgt.synchronize();

    if (narrow->is_fresh()) {
        // not from the shortlists, which an earlier request may have paused
        if (const float * row = tgt.n_outputs > 0 && tgt.sampling.samplers.empty() ? tgt.get_logits_ith(-1) : nullptr) {
            narrow->refill(row, tgt.model.vocab.n_tokens(), n_seqs);
        }
        tgt.shortlists.start_afresh();
    }

    narrow->learn(tgt.shortlists, n_seqs);
    narrow->admit_text(last, n_seqs);

    const auto [begin, end] = tgt.shortlists.all();

    if (narrow->choose(begin != end, n_seqs)) {
        gf_res_prev_active = nullptr;
    }

    narrow->flush();
}

const char * llama_narrow_init(llama_context * dft, const llama_context * tgt, bool is_forced) {
    const char * obstacle = dft->narrow_init(tgt->get_model());
    if (!obstacle) {
        dft->narrow->is_forced = is_forced;
    }
    return obstacle;
}

void llama_narrow_admit(llama_context * dft, const llama_token * prompt, size_t n_tokens, bool afresh) {
    if (afresh) {
        dft->narrow->reset();
    }
    dft->narrow->admit_text(prompt, n_tokens);
}

void llama_narrow_update(llama_context * dft, llama_context * tgt, const llama_token * last, int32_t n_seqs) {
    dft->narrow_update(*tgt, last, n_seqs);
}
