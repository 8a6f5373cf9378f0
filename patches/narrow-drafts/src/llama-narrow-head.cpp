#include "llama-narrow-head.h"

#include "llama-context.h"
#include "llama-model.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

static constexpr int64_t NARROWING = 8;

// with fewer, over 3% of the drafted tokens differ from those of the whole matrix
static constexpr int64_t N_ROWS_PER_SEQ = 6144;

// for each sequence and draft; more only displace better ones
static constexpr int32_t N_ADMITTED = 250;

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

    const int64_t n_rows = whole->ne[1] / NARROWING / 256 * 256;
    if (n_rows < N_ROWS_PER_SEQ) {
        return "the vocabulary is small";
    }
    if (n_rows * whole->nb[1] > size_max) {
        return "its copy of the rows would add over 2% to the weights";
    }

    tensors.reset(ggml_init({ 2 * ggml_tensor_overhead(), nullptr, /*no_alloc =*/true }));

    matrix = ggml_set_name(ggml_new_tensor_2d(tensors.get(), whole->type, whole->ne[0], n_rows), "narrow_head");
    ids    = ggml_set_name(ggml_new_tensor_1d(tensors.get(), GGML_TYPE_I32, n_rows), "narrow_head_ids");

    buf_device.reset(ggml_backend_alloc_ctx_tensors(tensors.get(), backend));
    ids_host = (llama_token *) llama_allocate(buf_host, ggml_backend_dev_host_buffer_type(dev), ggml_nbytes(ids));
    if (!buf_device || !ids_host) {
        return "there is no memory for it";
    }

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

    tokens.assign(whole->ne[1], ABSENT);
    std::fill_n(tokens.begin(), n_rows, PRESENT);

    stale.clear();
    was_reset = true;
    hand      = n_rows;
    n_against = 0;
}

bool llama_narrow_head::admit(llama_token token) {
    // the vocabularies of a target and its draft may differ at their ends
    if (token < 0 || (size_t) token >= tokens.size()) {
        return false;
    }
    if (tokens[token] != ABSENT) {
        tokens[token] = RECENT;
        return false;
    }

    const int64_t n_rows = matrix->ne[1];

    do {
        hand = (hand > n_rows / 2 ? hand : n_rows) - 1;
    } while (std::exchange(tokens[ids_host[hand]], PRESENT) == RECENT);

    tokens[std::exchange(ids_host[hand], token)] = ABSENT;
    tokens[token]                                = PRESENT;

    stale.push_back(hand);

    return true;
}

void llama_narrow_head::flush() {
    const size_t row_size = matrix->nb[1];

    if (std::exchange(was_reset, false)) {
        // in parts, since each copy gets only so many threads
        std::vector<ggml_copy> copies = { { ids->data, ids_host, ggml_nbytes(ids) } };
        for (size_t at = 0; at < ggml_nbytes(matrix); at += 256 * row_size) {
            copies.push_back({ (char *) matrix->data + at, (const char *) whole->data + at, 256 * row_size });
        }
        copy(backend, copies.data(), copies.size());
    }

    if (stale.empty()) {
        return;
    }

    std::vector<ggml_copy> copies;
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
    const bool is_better = (has_candidates || was_reset) && n_seqs * N_ROWS_PER_SEQ <= matrix->ne[1];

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

void llama_context::narrow_update(llama_context & tgt, int32_t n_seqs) {
    tgt.synchronize();

    if (narrow->is_fresh()) {
        tgt.shortlists.start_afresh();
    }

    const auto [first, last] = tgt.shortlists.all();

    if (narrow->choose(first != last, n_seqs)) {
        gf_res_prev_active = nullptr;
    }

    // the likeliest of each list first
    int32_t n_left = narrow->in_use ? n_seqs * N_ADMITTED : 0;
    for (int32_t rank = 0; rank < GGML_SHORTLIST_MIN && n_left > 0; ++rank) {
        for (const ggml_shortlist * list = first; list != last; ++list) {
            n_left -= rank < list->n && narrow->admit(list->tokens[rank].id);
        }
    }

    narrow->flush();
}

const char * llama_narrow_init(llama_context * dft, const llama_context * tgt) {
    return dft->narrow_init(tgt->get_model());
}

void llama_narrow_admit(llama_context * dft, const llama_token * prompt, size_t n_tokens, bool afresh) {
    llama_narrow_head & head = *dft->narrow;

    if (afresh) {
        head.reset();
    }

    // the latest tokens first, and only until they take half of the cache
    for (size_t i = n_tokens, n_left = head.n_cached() / 2; i-- > 0 && n_left > 0;) {
        n_left -= head.admit(prompt[i]);
    }
}

void llama_narrow_update(llama_context * dft, llama_context * tgt, int32_t n_seqs) {
    dft->narrow_update(*tgt, n_seqs);
}
