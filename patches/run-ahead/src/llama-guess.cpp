#include "llama-guess.h"

#include "llama-batch.h"
#include "llama-impl.h"
#include "llama-memory-recurrent.h"
#include "llama-model.h"

#include <algorithm>
#include <cstring>

static constexpr size_t ALIGN = 256;

// the logits of a larger batch go to the host before the next one starts
static constexpr int64_t N_ROWS_ASIDE = 8;

static_assert(ALIGN >= GGML_GUESS_MAX_ROWS*sizeof(llama_token), "no room for the tokens");

// a backend may fall back to another type
char * llama_allocate(ggml_backend_buffer_ptr & buf, ggml_backend_buffer_type_t buft, size_t size) {
    buf.reset(ggml_backend_buft_alloc_buffer(buft, size));
    if (!buf || ggml_backend_buffer_get_type(buf.get()) != buft) {
        return nullptr;
    }

    LLAMA_LOG_INFO("llama_guess: %10s buffer size = %8.2f MiB\n", ggml_backend_buft_name(buft), size/1024.0/1024.0);

    return (char *) ggml_backend_buffer_get_base(buf.get());
}

std::vector<ggml_backend_sched_input> llama_inputs_of(ggml_backend_sched_t sched, const ggml_tensor * tokens) {
    std::vector<ggml_backend_sched_input> inputs(ggml_backend_sched_get_last_inputs(sched, tokens, nullptr));
    ggml_backend_sched_get_last_inputs(sched, tokens, inputs.data());
    return inputs;
}

ggml_tensor * llama_embd_input_of(ggml_backend_sched_t sched, const ggml_tensor * tokens, const ggml_tensor * table) {
    ggml_tensor * found = nullptr;

    for (const auto & [input, copy, early] : llama_inputs_of(sched, tokens)) {
        if (early) {
            continue;
        }
        if (found || input->op != GGML_OP_GET_ROWS || input->src[0] != table || input->src[1] != tokens) {
            return nullptr;
        }
        found = copy;
    }

    return found;
}

std::vector<ggml_tensor *> llama_guess::state_tensors() const {
    std::vector<ggml_tensor *> tensors;
    if (recr) {
        for (const auto * layers : { &recr->r_l, &recr->s_l, &recr->p_l }) {
            std::copy_if(layers->begin(), layers->end(), std::back_inserter(tensors), [](ggml_tensor * t) { return t && t->ne[0] > 0; });
        }
    }
    return tensors;
}

size_t llama_guess::state_size() const {
    size_t size = 0;
    for (const ggml_tensor * t : state_tensors()) {
        size += GGML_PAD(t->nb[1], ALIGN);
    }
    return size;
}

const char * llama_guess::init_on_host() {
    char * base = llama_allocate(buf_host, ggml_backend_cpu_buffer_type(), ALIGN + state_size() + spans_size);
    if (!base) {
        return "there is no memory for it";
    }

    ids   = (llama_token *) base;
    state = base + ALIGN;
    spans = state + state_size();

    return nullptr;
}

const char * llama_guess::init(ggml_backend_sched_t sched, const ggml_tensor * tokens, const ggml_tensor * logits) {
    backend = ggml_backend_sched_get_tensor_backend(sched, const_cast<ggml_tensor *>(logits));

    ggml_backend_dev_t dev = ggml_backend_get_device(backend);
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(dev);

    if (model.devices.empty() || dev != model.devices[0].dev || model.dev_layer(0) != dev) {
        return "not all layers are on one GPU";
    }

    guess = reg ? (ggml_backend_guess_t) ggml_backend_reg_get_proc_address(reg, "ggml_backend_guess") : nullptr;
    copy  = reg ? (ggml_backend_copy_t)  ggml_backend_reg_get_proc_address(reg, "ggml_backend_copy")  : nullptr;

    if (!guess || !copy || !ggml_backend_dev_host_buffer_type(dev)) {
        return "the backend has no kernels for it";
    }
    if (!llama_embd_input_of(sched, tokens, model.tok_embd) || logits->ne[0] > model.tok_embd->ne[1]) {
        return "the host does more for a step than look up the token";
    }
    for (const ggml_tensor * t : state_tensors()) {
        if (ggml_backend_buffer_get_type(t->buffer) != ggml_backend_dev_buffer_type(dev)) {
            return "the recurrent state is not on the GPU";
        }
    }

    const size_t list_size = GGML_PAD(model.vocab.n_tokens()*sizeof(*adjusted), ALIGN);

    char * host = llama_allocate(buf_host, ggml_backend_dev_host_buffer_type(dev), ALIGN + list_size);
    if (!host) {
        return "host memory cannot be pinned";
    }

    ids      = (llama_token *) host;
    adjusted = (ggml_sample_adjustment *) (host + ALIGN);

    const int64_t n_values = logits->ne[0]*std::min<int64_t>(logits->ne[1], recr ? 1 : N_ROWS_ASIDE);

    const size_t kept_size = state_size() + GGML_PAD(spans_size, ALIGN);

    state = llama_allocate(buf_device, ggml_backend_dev_buffer_type(dev), kept_size + list_size + n_values*sizeof(float));
    side.reset(ggml_backend_dev_init(dev, nullptr));
    handover.reset(ggml_backend_event_new(dev));
    if (!state || !side || !handover) {
        return "the GPU has no memory for it";
    }

    const ggml_context_ptr ctx(ggml_init({ 2*ggml_tensor_overhead(), nullptr, /*no_alloc =*/ true }));

    listed = *ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I8,  list_size);
    aside  = *ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, n_values);
    ggml_backend_tensor_alloc(buf_device.get(), &listed, state + kept_size);
    ggml_backend_tensor_alloc(buf_device.get(), &aside,  state + kept_size + list_size);

    spans  = state + state_size();
    t_save = time_save_state();

    return embeddings.init(model, dev);
}

const char * llama_token_table::init(const llama_model & model, ggml_backend_dev_t dev) {
    if (!ggml_guess_supports_type(model.tok_embd->type)) {
        return "the GPU cannot look up token embeddings of this type";
    }

    table = *model.tok_embd;

    // a tied output is the same table, on the device
    const ggml_tensor * output = model.output;
    if (output && strcmp(output->name, table.name) == 0 && output->type == table.type && ggml_are_same_shape(output, &table) &&
            ggml_backend_buffer_get_type(output->buffer) == ggml_backend_dev_buffer_type(dev)) {
        table = *output;
        return nullptr;
    }

    if (!ggml_backend_buffer_is_host(table.buffer)) {
        return "the token embeddings are not in plain host memory";
    }

    // the device reads one row a step, so the table can stay in host memory, but it has to be pinned
    ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(dev);
    if (ggml_backend_buffer_get_type(table.buffer) != pinned) {
        char * data = llama_allocate(buf_table, pinned, ggml_nbytes(&table));
        if (!data) {
            return "host memory cannot be pinned";
        }
        table.data   = memcpy(data, table.data, ggml_nbytes(&table));
        table.buffer = buf_table.get();
    }

    return nullptr;
}

bool llama_guess::wants(ggml_backend_sched_t sched, const ggml_tensor * tokens, const ggml_guess_params * params) {
    const int64_t n_rows = tokens->ne[0];

    // there is room for the state of one sequence, which is all that a run with one cell overwrites
    if (n_rows > GGML_GUESS_MAX_ROWS || (recr && recr->n != 1)) {
        return false;
    }

    size_t n_adjusted = 0;
    for (int64_t i = 0; i < n_rows; ++i) {
        n_adjusted += params[i].n_adjusted;
    }

    if (n_adjusted > model.vocab.n_tokens() || (backend && !llama_embd_input_of(sched, tokens, model.tok_embd))) {
        return false;
    }

    if (n_pause > 0) {
        n_pause--;
        return false;
    }

    return true;
}

// the inputs are not pinned if that had failed
bool llama_guess::is_pinned(const ggml_tensor * input) const {
    return ggml_backend_buffer_get_type(input->buffer) == ggml_backend_buffer_get_type(buf_host.get());
}

bool llama_guess::takes_foreseen(ggml_backend_sched_t sched, const ggml_tensor * tokens, const std::vector<llama_span> & overwritten) const {
    size_t size = 0;
    for (const llama_span & span : overwritten) {
        size += span.room();
    }
    if (size > spans_size) {
        return false;
    }

    const auto inputs = llama_inputs_of(sched, tokens);

    return !recr && std::all_of(inputs.begin(), inputs.end(), [&](const ggml_backend_sched_input & in) { return is_pinned(in.input); });
}

void llama_guess::run(const std::vector<ggml_copy> & copies) const {
    if (!backend) {
        for (const auto & c : copies) {
            memcpy(c.dst, c.src, c.size);
        }
    } else if (!copies.empty()) {
        copy(backend, copies.data(), copies.size());
    }
}

std::vector<ggml_copy> llama_guess::save_state(const std::vector<llama_span> & overwritten) {
    std::vector<ggml_copy> save;

    undo.clear();

    char * spare = state;
    for (const ggml_tensor * t : state_tensors()) {
        char * row = (char *) t->data + recr->head*t->nb[1];

        save.push_back({ spare, row, t->nb[1] });
        undo.push_back({ row, spare, t->nb[1] });

        spare += GGML_PAD(t->nb[1], ALIGN);
    }

    spare = spans;
    for (const llama_span & span : overwritten) {
        save.push_back({ spare, span.data, span.size });
        undo.push_back({ span.data, spare, span.size });

        spare += span.room();
    }

    return save;
}

int64_t llama_guess::time_save_state() {
    constexpr int N_TRIES  = 3;
    constexpr int N_COPIES = 8; // in a row, so that the wait for the device counts for little

    const std::vector<ggml_copy> save = save_state({});
    undo.clear();

    int64_t best = save.empty() ? 0 : INT64_MAX;
    for (int i = 0; i < N_TRIES && !save.empty(); ++i) {
        const int64_t t_start = ggml_time_us();
        for (int j = 0; j < N_COPIES; ++j) {
            run(save);
        }
        ggml_backend_synchronize(backend);
        best = std::min(best, (ggml_time_us() - t_start)/N_COPIES);
    }
    return best;
}

void llama_guess::take_back() {
    run(undo);
    undo.clear();
}

void llama_guess::upload(ggml_backend_sched_t sched, const ggml_tensor * tokens, bool only_early) const {
    std::vector<ggml_copy> copies;

    for (const auto & [input, input_copy, early] : llama_inputs_of(sched, tokens)) {
        if (only_early && !early) {
            continue;
        }
        if (!is_pinned(input)) {
            ggml_backend_sched_upload_ahead(sched, tokens);
            return;
        }
        copies.push_back({ input_copy->data, input->data, ggml_nbytes(input) });
    }

    run(copies);
}

std::vector<ggml_guess_params> llama_guess::upload_adjustments(const ggml_guess_params * params, int64_t n_rows) {
    std::vector<ggml_guess_params> rows(params, params + n_rows);

    size_t n = 0;
    for (auto & row : rows) {
        std::copy_n(row.adjusted, row.n_adjusted, adjusted + n);

        row.adjusted = (const ggml_sample_adjustment *) listed.data + n;
        n           += row.n_adjusted;
    }

    // the host has waited for the last guess, so nothing reads either list
    if (n > 0) {
        ggml_backend_tensor_set_async(side.get(), &listed, adjusted, 0, n*sizeof(*adjusted));
        ggml_backend_event_record(handover.get(), side.get());
        ggml_backend_event_wait(backend, handover.get());
    }

    return rows;
}

void llama_guess::guess_on_host(ggml_tensor * tokens, const float * logits, const ggml_guess_params * params) {
    const int64_t n_vocab = model.vocab.n_tokens();

    for (int64_t i = 0; i < tokens->ne[0]; ++i) {
        std::vector<float> row(logits + i*n_vocab, logits + (i + 1)*n_vocab);

        for (int32_t j = 0; j < params[i].n_banned; ++j) {
            row[params[i].banned[j]] = -INFINITY;
        }
        for (int32_t j = 0; j < params[i].n_adjusted; ++j) {
            const ggml_sample_adjustment & token = params[i].adjusted[j];
            row[token.id] = ggml_sample_adjust(row[token.id], token, params[i].penalties);
        }

        ids[i] = std::max_element(row.begin(), row.end()) - row.begin();
    }

    ggml_backend_tensor_set(tokens, ids, 0, ggml_nbytes(tokens));
}

void llama_guess::queue(ggml_backend_sched_t sched, ggml_tensor * tokens, ggml_tensor * logits, const ggml_guess_params * params,
        const std::vector<llama_span> & overwritten, float * logits_host, bool send_logits, ggml_backend_event_t done) {
    const auto rows = backend && params ? upload_adjustments(params, tokens->ne[0]) : std::vector<ggml_guess_params>();

    std::vector<ggml_copy> save = save_state(overwritten);
    if (send_logits) {
        save.push_back({ aside.data, logits->data, ggml_nbytes(logits) });
    }
    run(save);

    if (!backend) {
        if (params) {
            guess_on_host(tokens, logits_host, params);
        }
        return;
    }

    // the guess comes first, since the uploads may overwrite the logits
    if (params) {
        guess(backend, logits, rows.data(), &embeddings.table, ids, llama_embd_input_of(sched, tokens, model.tok_embd));
    }
    upload(sched, tokens, /*only_early =*/ params != nullptr);

    if (send_logits) {
        ggml_backend_event_record(handover.get(), backend);
        ggml_backend_event_wait(side.get(), handover.get());
        ggml_backend_tensor_get_async(side.get(), &aside, logits_host, 0, ggml_nbytes(logits));
    }

    ggml_backend_event_record(done, send_logits ? side.get() : backend);
}

bool llama_guess::is_right(const llama_batch_ext & batch) {
    const bool right = std::equal(batch.tokens.begin(), batch.tokens.end(), ids,
            [](const llama_batch_ext::token & tok, llama_token id) { return tok.id == id; });

    LLAMA_LOG_DEBUG("guess_is_right: %s\n", right ? "yes" : "no");

    // one wrong guess after many right ones is only rounding
    if (!right && n_right < N_PAUSE) {
        n_pause = N_PAUSE;
    }
    n_right = right ? std::min(n_right + 1, N_PAUSE) : 0;

    return right;
}
