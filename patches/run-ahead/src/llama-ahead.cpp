#include "llama-ahead.h"

#include "llama-batch.h"
#include "llama-context.h"
#include "llama-graph.h"
#include "llama-memory-heads.h"
#include "llama-memory-parts.h"
#include "llama-model.h"

#include "ggml-sched-ahead.h"

#include <algorithm>
#include <cstring>
#include <typeinfo>
#include <utility>

template <typename... Ts>
static bool is_one_of(const std::type_info & type) {
    return ((type == typeid(Ts)) || ...);
}

// for the classes that a model's source keeps to itself
static bool is_named(const llm_graph_input_i & input, const char * name) {
    return strstr(typeid(input).name(), name);
}

// a second copy of the token ids, for a table with an embedding for each layer
static bool is_layer_lookup(const llm_graph_input_i & input) {
    return is_named(input, "llm_graph_input_gemma4_ple");
}

bool llama_ignores_tokens(const llm_graph_input_i & input) {
    return is_named(input, "llm_graph_input_gemma4_prune") || is_one_of<llm_graph_input_pos, llm_graph_input_attn_temp, llm_graph_input_out_ids, llm_graph_input_batch_idxs, llm_graph_input_rs,
        llm_graph_input_attn_kv,    llm_graph_input_attn_k,       llm_graph_input_attn_kv_iswa, llm_graph_input_attn_k_iswa,
        llm_graph_input_mem_hybrid, llm_graph_input_mem_hybrid_k, llm_graph_input_mem_hybrid_iswa>(typeid(input));
}

// the input that takes the token ids, if it is known that no other input but a layer lookup depends on them
static llm_graph_input_embd * token_input_of(const llm_graph_result & res) {
    llm_graph_input_embd * found = nullptr;

    for (const auto & ptr : res.inputs) {
        llm_graph_input_i & input = *ptr;

        if (typeid(input) == typeid(llm_graph_input_embd) && !found) {
            found = static_cast<llm_graph_input_embd *>(&input);
        } else if (!llama_ignores_tokens(input) && !is_layer_lookup(input)) {
            return nullptr;
        }
    }

    return found && found->tokens ? found : nullptr;
}

static bool is_plain_token(const llama_batch_ext::token & tok, uint32_t n_vocab) {
    return tok.id >= 0 && (uint32_t) tok.id < n_vocab && tok.output && tok.seq_ids.size() == 1 &&
        !tok.has_embd && !tok.has_state && tok.embd_row < 0 && tok.state_row < 0 && tok.decision_order == 0;
}

// Takes a ubatch back out of the memory at the end of a scope.
// A cell that it evicted is left empty. It had left the sliding window, and the ubatch may yet write there.
class llama_memory_trial {
public:
    llama_memory_trial(llama_memory_i * mem, const llama_ubatch & ubatch) : parts(mem), ubatch(ubatch) {
        if (parts.recr) {
            cells = parts.recr->cells;
            head  = parts.recr->head;
            used  = parts.recr->used;
        }
    }

    ~llama_memory_trial() {
        for (uint32_t i = 0; parts.attn && i < ubatch.n_tokens; ++i) {
            if (i == 0 || ubatch.seq_id[i][0] != ubatch.seq_id[i - 1][0]) {
                parts.attn->seq_rm(ubatch.seq_id[i][0], ubatch.pos[i], -1);
            }
        }

        if (parts.recr) {
            parts.recr->cells = std::move(cells);
            parts.recr->head  = head;
            parts.recr->used  = used;
        }
    }

private:
    const llama_memory_parts parts;
    const llama_ubatch &     ubatch;

    std::vector<llama_memory_recurrent::mem_cell> cells;

    uint32_t head = 0;
    uint32_t used = 0;
};

const char * llama_context::context_obstacle() const {
    const auto & layer_inp = cparams.embeddings_layer_inp;

    if (!sampling.samplers.empty() || cparams.embeddings || cparams.embeddings_nextn ||
            std::find(layer_inp.begin(), layer_inp.end(), true) != layer_inp.end()) {
        return "a step puts out more than logits";
    }
    if (cparams.ctx_type != LLAMA_CONTEXT_TYPE_DEFAULT || cparams.ctx_other || !cparams.causal_attn) {
        return "this context does not generate text by itself";
    }
    if (const llama_memory_parts parts(memory.get()); (!parts.attn && !parts.recr) || cparams.n_rs_seq > 0) {
        return "this kind of cache cannot take a token back";
    }
    if (moe_cache) {
        return "experts are cached on the GPU";
    }
    if (graph_reuse_disable) {
        return "graphs are not reused";
    }
    return nullptr;
}

const char * llama_context::graph_obstacle(const llm_graph_result & res) const {
    if (!res.get_logits() || res.get_logits()->ne[0] != model.vocab.n_tokens() || !token_input_of(res)) {
        return "this architecture has an input that may depend on the token";
    }
    if (model.per_layer_tok_embd && !ggml_backend_buffer_is_host(model.per_layer_tok_embd->buffer)) {
        return "the embeddings for each layer are not on the host";
    }
    return ggml_backend_sched_upload_ahead_obstacle(sched.get());
}

const char * llama_context::prepare_obstacle() {
    if (const char * obstacle = context_obstacle()) {
        return obstacle;
    }

    prepare_discard();
    sched_reserve();
    synchronize();

    const uint32_t n_seqs = cparams.n_seq_max;

    graph_reserve(n_seqs, n_seqs, n_seqs, memory->init_full().get(), /*split_only =*/ true);

    return graph_obstacle(*gf_res_reserve);
}

const char * llama_context::draft_obstacle() const {
    if (const llama_memory_parts parts(memory.get()); parts.recr) {
        return "a recurrent state cannot take two drafts back";
    }
    return nullptr;
}

// whether each token is one more of its sequence, and the graph will serve
bool llama_context::continues(const llama_batch_ext & batch) const {
    if (!gf_res_prev_active || sched_need_reserve || context_obstacle()) {
        return false;
    }

    const llama_batch_ext::token * prev = nullptr;

    for (const auto & tok : batch.tokens) {
        const bool drafted = prev && prev->seq_ids == tok.seq_ids;

        if (!is_plain_token(tok, model.vocab.n_tokens()) || (drafted && draft_obstacle()) ||
                tok.pos[0] != (drafted ? prev->pos[0] : memory->seq_pos_max(*tok.seq_ids.begin())) + 1) {
            return false;
        }
        prev = &tok;
    }

    return true;
}

bool llama_context::prepare(const llama_batch_ext & batch, const ggml_guess_params * guess_params, bool foreseen) {
    if (ahead.mctx) {
        prepare_discard();
    }

    const uint32_t n_tokens = batch.tokens.size();

    llm_graph_result * res = gf_res_prev_active;

    if (n_tokens == 0 || n_tokens != n_outputs || !continues(batch) || graph_obstacle(*res) || !balloc->init(batch, model.vocab, false)) {
        return false;
    }

    // Finding cells for several ubatches may evict some that are still in a window. The graph is that of the last.
    if (res->get_logits()->ne[1] != n_tokens) {
        return false;
    }

    // if so, the running batch has drafts too
    const bool has_drafts = std::adjacent_find(batch.tokens.begin(), batch.tokens.end(),
            [](const auto & a, const auto & b) { return a.seq_ids == b.seq_ids; }) != batch.tokens.end();

    const llama_memory_heads heads(memory.get(), /*n_kept =*/ has_drafts ? n_tokens : 0);

    auto mctx = memory->init_batch(*balloc, cparams.n_ubatch, false);
    if (!mctx || mctx->get_status() != LLAMA_MEMORY_STATUS_SUCCESS) {
        return false;
    }

    const llama_ubatch & ubatch = mctx->get_ubatch();

    const auto & out_ids = balloc->get_out_ids();
    if (ubatch.n_tokens != n_tokens || !std::is_sorted(out_ids.begin(), out_ids.end())) {
        return false;
    }

    std::vector<llama_span> overwritten;

    {
        const llama_memory_trial trial(memory.get(), ubatch);

        if (!mctx->apply() || !res->can_reuse(graph_params(res, ubatch, mctx.get(), LLM_GRAPH_TYPE_DEFAULT))) {
            return false;
        }
        res->set_inputs(&ubatch);

        overwritten = heads.overwritten();
    }

    ggml_backend_t backend = ggml_backend_sched_get_tensor_backend(sched.get(), res->get_logits());
    if (!ahead.logits_ready) {
        ahead.logits_ready.reset(ggml_backend_event_new(ggml_backend_get_device(backend)));
    }

    ggml_tensor * tokens = token_input_of(*res)->tokens;

    ahead.mctx     = std::move(mctx);
    ahead.foreseen = foreseen && ahead.guess && ahead.guess->takes_foreseen(sched.get(), tokens, overwritten) &&
        ggml_backend_sched_compute_first_splits(sched.get()) == GGML_STATUS_SUCCESS;
    ahead.launched = ahead.foreseen || (guess_params && ahead.guess && ahead.guess->wants(sched.get(), tokens, guess_params));

    if (ahead.launched) {
        const bool send_logits = std::exchange(ahead.logits_due, nullptr) != nullptr;

        ahead.guess->queue(sched.get(), tokens, res->get_logits(), guess_params, overwritten, logits.data, send_logits, ahead.logits_ready.get());

        if (ggml_backend_sched_compute_last_split(sched.get()) != GGML_STATUS_SUCCESS) {
            prepare_discard();
            return false;
        }
        return true;
    }

    // the logits of the running batch must not have to wait for the uploads
    fetch_logits();
    if (ahead.logits_ready) {
        ggml_backend_event_record(ahead.logits_ready.get(), backend);
    }

    ggml_backend_sched_upload_ahead(sched.get(), tokens);

    return true;
}

const char * llama_context::guess_init(bool on_host, int32_t n_foreseen) {
    if (cparams.cb_eval) {
        return "an evaluation callback is set";
    }
    if (const char * obstacle = prepare_obstacle()) {
        return obstacle;
    }

    if (model.per_layer_tok_embd) {
        return "the host looks up an embedding for each layer";
    }

    auto guess = std::make_unique<llama_guess>(model, llama_memory_parts(memory.get()).recr, n_foreseen*llama_memory_heads::cell_room(memory.get()));

    const char * obstacle = on_host && backends.size() == 1 ? guess->init_on_host() :
        guess->init(sched.get(), token_input_of(*gf_res_reserve)->tokens, gf_res_reserve->get_logits());

    ahead.guess = obstacle ? nullptr : std::move(guess);

    return obstacle;
}

int64_t llama_context::guess_cost_us() const {
    return ahead.guess ? ahead.guess->cost_us() : 0;
}

void llama_context::fetch_logits() {
    if (ggml_tensor * t_logits = std::exchange(ahead.logits_due, nullptr)) {
        ggml_backend_tensor_get_async(ggml_backend_sched_get_tensor_backend(sched.get(), t_logits), t_logits, logits.data, 0, ggml_nbytes(t_logits));
    }
}

void llama_context::prepare_discard() {
    fetch_logits();

    if (ahead.mctx) {
        if (ahead.launched) {
            ahead.guess->take_back();
        }
        if (ahead.logits_ready) {
            ggml_backend_event_synchronize(ahead.logits_ready.get());
        }

        ahead.mctx.reset();
        ggml_backend_sched_synchronize(sched.get());
    }
}

bool llama_context::is_prepared(const llama_batch_ext & batch) {
    if (!ahead.mctx || !continues(batch)) {
        return false;
    }

    const llama_ubatch & ubatch = ahead.mctx->get_ubatch();
    if (ubatch.n_tokens != batch.tokens.size()) {
        return false;
    }

    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        const auto & tok = batch.tokens[i];
        if (*tok.seq_ids.begin() != ubatch.seq_id[i][0] || tok.pos[0] != ubatch.pos[i] || (ahead.foreseen && tok.id != ubatch.token[i])) {
            return false;
        }
    }

    if (ahead.launched && ahead.logits_ready) {
        ggml_backend_event_synchronize(ahead.logits_ready.get());
    }

    return !ahead.launched || ahead.foreseen || ahead.guess->is_right(batch);
}

int llama_context::decode_prepared(const llama_batch_ext & batch) {
    const llama_memory_context_ptr mctx = std::move(ahead.mctx);

    const llama_ubatch & ubatch = mctx->get_ubatch();

    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        ubatch.token[i] = batch.tokens[i].id;
    }

    if (ahead.foreseen) {
        LLAMA_LOG_DEBUG("%s: using the foreseen step\n", __func__);
    }

    if (t_compute_start_us == 0) {
        t_compute_start_us = ggml_time_us();
    }
    n_queued_tokens += ubatch.n_tokens;

    llm_graph_result     * res = gf_res_prev_active;
    llm_graph_input_embd * inp = token_input_of(*res);

    if (!ahead.launched) {
        for (const auto & input : res->inputs) {
            if (input.get() == inp || is_layer_lookup(*input)) {
                input->set_input(&ubatch);
            }
        }
        ggml_backend_sched_use_uploads(sched.get(), inp->tokens);
    }

    switch (ahead.launched ? GGML_STATUS_SUCCESS : graph_compute(res->get_gf(), ubatch.n_tokens > 1)) {
        case GGML_STATUS_ABORTED:      return  2;
        case GGML_STATUS_ALLOC_FAILED: return -2;
        case GGML_STATUS_FAILED:       return -3;
        case GGML_STATUS_SUCCESS:      break;
    }

    // if the next batch is launched ahead too, it need not wait for this copy
    ahead.logits_due = res->get_logits();
    if (!ahead.launched || !ahead.guess->can_send_logits(ahead.logits_due)) {
        fetch_logits();
    }

    // the rest is bookkeeping, and the device is busy by now
    mctx->apply();
    n_reused++;

    output_swaps.clear();
    std::fill(output_ids.begin(), output_ids.end(), -1);
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        output_ids[i] = i;
    }

    return 0;
}

bool llama_prepare(llama_context * ctx, const llama_batch_ext * batch) {
    return ctx->prepare(*batch, nullptr, false);
}

bool llama_prepare_and_guess(llama_context * ctx, const llama_batch_ext * batch, const ggml_guess_params * guess) {
    return ctx->prepare(*batch, guess, false);
}

bool llama_prepare_and_launch(llama_context * ctx, const llama_batch_ext * batch) {
    return ctx->prepare(*batch, nullptr, true);
}

const char * llama_guess_init(llama_context * ctx, bool on_host, int32_t n_foreseen) {
    return ctx->guess_init(on_host, n_foreseen);
}

int64_t llama_guess_cost_us(const llama_context * ctx) {
    return ctx->guess_cost_us();
}

void llama_prepare_discard(llama_context * ctx) {
    ctx->prepare_discard();
}

const char * llama_prepare_obstacle(llama_context * ctx) {
    return ctx->prepare_obstacle();
}

const char * llama_prepare_draft_obstacle(const llama_context * ctx) {
    return ctx->draft_obstacle();
}

const char * llama_queue_inputs_obstacle(const llama_context * ctx) {
    return ggml_backend_sched_queue_obstacle(ctx->get_sched());
}
