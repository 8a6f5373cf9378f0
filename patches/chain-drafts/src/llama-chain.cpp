#include "llama-chain.h"

#include "llama-batch.h"
#include "llama-context.h"
#include "llama-feed.h"
#include "llama-model.h"

#include <algorithm>
#include <functional>
#include <unordered_set>
#include <utility>

// `n` rows of a matrix, from `first` on
static ggml_tensor rows_of(const ggml_tensor & matrix, int64_t first, int64_t n) {
    ggml_tensor rows = matrix;

    rows.data  = (char *) matrix.data + first * matrix.nb[1];
    rows.ne[1] = n;
    rows.nb[2] = rows.nb[3] = n * matrix.nb[1];

    return rows;
}

static void * row_of(const ggml_tensor * matrix, int64_t i) {
    return (char *) matrix->data + i * matrix->nb[1];
}

// Leaves out of a graph whatever does not lead to a write to the cache. Its inputs stay, so that they can be set.
static void keep_only_stores(ggml_context * ctx, ggml_cgraph * gf) {
    const std::vector<ggml_tensor *> nodes(ggml_graph_nodes(gf), ggml_graph_nodes(gf) + ggml_graph_n_nodes(gf));

    std::unordered_set<const ggml_tensor *> needed;
    std::vector<ggml_tensor *>              inputs;

    for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) {
        const ggml_tensor * node = *it;

        const bool is_view = node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE ||
                             node->op == GGML_OP_TRANSPOSE;
        if (!is_view && node->view_src && node->view_src->buffer) {
            needed.insert(node);
        }

        for (ggml_tensor * src : node->src) {
            if (src && needed.count(node)) {
                needed.insert(src);
            }
            if (src && (src->flags & GGML_TENSOR_FLAG_INPUT)) {
                inputs.push_back(src);
            }
        }
    }

    ggml_graph_clear(gf);

    for (ggml_tensor * node : nodes) {
        if (needed.count(node)) {
            ggml_build_forward_expand(gf, node);
        }
    }

    // as views, since the allocator does not notice when a tensor that no node reads has outgrown its place
    for (ggml_tensor * input : inputs) {
        if (needed.insert(input).second) {
            ggml_build_forward_expand(gf, ggml_view_1d(ctx, input, 0, 0));
        }
    }
}

struct llama_chain {
    llama_context & tgt;
    llama_context & dft;

    const int32_t n_seq_max;
    const bool    is_mtp;

    const char * verify_obstacle = nullptr;

    llama_chain(llama_context & tgt, llama_context & dft) :
        tgt(tgt), dft(dft), n_seq_max(dft.n_seq_max()), is_mtp(dft.cparams.ctx_type == LLAMA_CONTEXT_TYPE_MTP) {}

    ~llama_chain() {
        dft.synchronize();
        tgt.synchronize();
        dft.trim = nullptr;
    }

    const char * init(int32_t n_steps) {
        if (tgt.cparams.cb_eval || dft.cparams.cb_eval) {
            return "an evaluation callback is set";
        }
        if (const char * obstacle = init_feed(dft, feed_dft)) {
            return obstacle;
        }

        ggml_backend_dev_t dev = ggml_backend_get_device(feed_dft.backend);

        guess = (ggml_backend_guess_t) ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(dev),
                                                                         "ggml_backend_guess");

        const ggml_tensor * logits = dft.gf_res_reserve->get_logits();
        if (!guess || logits->ne[0] != dft.model.vocab.n_tokens() || logits->ne[0] > dft.model.tok_embd->ne[1]) {
            return "the GPU cannot pick the draft's tokens";
        }
        if (is_mtp && (!dft.supports_state_row() || tgt.h_nextn_dev_dev != dev)) {
            return "the target's hidden states are not on the draft's GPU";
        }
        if (const char * obstacle = table_dft.init(dft.model, dev)) {
            return obstacle;
        }

        verify_obstacle = init_verification(dev, logits->ne[0]);

        if (!allocate(dev, n_steps)) {
            return "there is no memory for it";
        }

        if (is_mtp) {
            dft.trim = keep_only_stores;
        }

        return nullptr;
    }

    int32_t draft(const llama_batch_ext & first, int32_t n_steps) {
        GGML_ASSERT(n_steps * n_seq_max <= embd_dft->ne[1] && (int32_t) first.tokens.size() <= n_seq_max);

        llama_batch_ext batch = first;

        std::vector<llama_feed::row> rows(batch.tokens.size());

        places.clear();

        int32_t n_done = 0;
        for (; n_done < n_steps; ++n_done) {
            const bool   is_last  = n_done + 1 == n_steps;
            const size_t n_before = places.size();

            // a step may be split, and its later parts still have to read the states from the step before
            const int64_t first_state = n_done % 2 * n_seq_max - (int64_t) n_before;

            const auto after_ubatch = [&](const llm_graph_result & res, const llama_ubatch & ubatch) {
                const int64_t at = places.size();

                if (is_mtp && !is_last) {
                    feed_dft.copy({ { row_of(states, first_state + at), res.get_h_nextn()->data,
                                      ubatch.n_tokens * states->nb[1] } });
                }
                pick(*res.get_logits(), at);

                for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
                    rows[ubatch.data->batch_idxs[i]] = { row_of(embd_dft, at + i),
                                                         is_mtp ? row_of(states, first_state + at + i) : nullptr };
                    places.emplace_back(ubatch.seq_id[i][0], ubatch.pos[i] + 1);
                }
            };

            if (!queue_draft(batch, rows, after_ubatch)) {
                places.resize(n_before);
                break;
            }

            for (auto & token : batch.tokens) {
                token.pos[0]++;
            }
        }

        ggml_backend_event_record(drafted.get(), feed_dft.backend);

        return n_done;
    }

    void forget() { places.clear(); }

    llama_token token(llama_seq_id seq_id, llama_pos pos) const {
        const int64_t place = place_of(seq_id, pos);
        if (place < 0) {
            return LLAMA_TOKEN_NULL;
        }

        ggml_backend_event_synchronize(drafted.get());

        return ids[place];
    }

    int32_t verify(const llama_batch_ext & batch) {
        GGML_ASSERT(!verify_obstacle);

        if (places.empty()) {
            return tgt.decode(batch);
        }

        std::vector<llama_feed::row> rows(batch.tokens.size());

        for (size_t i = 0; i < rows.size(); ++i) {
            const int64_t place = place_of(*batch.tokens[i].seq_ids.begin(), batch.tokens[i].pos[0]);

            rows[i].embd = place < 0 ? nullptr : row_of(embd_tgt, place);
        }

        const scoped_launcher launcher(tgt, [&](llm_graph_result & res, const llama_ubatch & ubatch) {
            if (feed_tgt.upload(tgt.sched.get(), res, ubatch, rows, drafted.get())) {
                LLAMA_LOG_DEBUG("llama_chain: the verification is queued behind the drafts\n");
                return feed_tgt.launch(tgt.sched.get());
            }

            // an adapter or a sampler needs the tokens on the host
            for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
                if (const llama_token id = token(ubatch.seq_id[i][0], ubatch.pos[i]); id != LLAMA_TOKEN_NULL) {
                    ubatch.token[i] = id;
                }
            }
            for (const auto & input : res.inputs) {
                if (dynamic_cast<llm_graph_input_embd *>(input.get())) {
                    input->set_input(&ubatch);
                }
            }
            return tgt.graph_compute(res.get_gf(), ubatch.n_tokens > 1);
        });

        return tgt.decode(batch);
    }

    bool catch_up(const llama_batch_ext & batch) {
        const int32_t n_tokens = batch.tokens.size();

        GGML_ASSERT(n_tokens <= n_rows());

        // Even a draft model that needs nothing from the target waits, since the device is idle while the host samples.
        if (ggml_backend_t backend = tgt.backend_from_dev(ggml_backend_get_device(feed_dft.backend))) {
            ggml_backend_event_record(verified.get(), backend);
            ggml_backend_event_wait(feed_dft.backend, verified.get());
        }

        std::vector<llama_feed::row> rows(n_tokens);

        if (is_mtp) {
            ggml_backend_tensor_get_async(feed_dft.backend, tgt.h_nextn_dev, states_host, 0, n_tokens * states->nb[1]);
            ggml_backend_event_record(fetched.get(), feed_dft.backend);

            for (int32_t i = 1; i < n_tokens; ++i) {
                if (batch.tokens[i].seq_ids == batch.tokens[i - 1].seq_ids) {
                    rows[i].state = row_of(tgt.h_nextn_dev, i - 1);
                }
            }
        }

        const bool ok = queue_draft(batch, rows, nullptr);

        // the target's next batch overwrites its hidden states
        if (is_mtp) {
            ggml_backend_event_record(tgt.ev_h_nextn_read.get(), feed_dft.backend);
            tgt.ev_h_nextn_read_recorded = true;
        }

        return ok;
    }

    int32_t n_rows() const { return embd_dft->ne[1] + n_seq_max; }

    const float * state(int32_t i) const {
        ggml_backend_event_synchronize(fetched.get());

        return states_host + i * states->ne[0];
    }

  private:
    llama_feed feed_dft;
    llama_feed feed_tgt;

    llama_token_table table_dft;
    llama_token_table table_tgt;  // unless it is the same

    ggml_backend_guess_t guess = nullptr;

    // The sequence and position of each drafted token. `ids`, `embd_dft` and `embd_tgt` are in the same order.
    std::vector<std::pair<llama_seq_id, llama_pos>> places;

    ggml_context_ptr        tensors;
    ggml_backend_buffer_ptr buf_device;
    ggml_backend_buffer_ptr buf_host;

    ggml_tensor * embd_dft = nullptr;
    ggml_tensor * embd_tgt = nullptr;
    ggml_tensor * states   = nullptr;  // the draft's own hidden states, of two steps

    llama_token * ids         = nullptr;  // in buf_host
    float *       states_host = nullptr;  // the target's, in buf_host

    ggml_backend_event_ptr drafted;
    ggml_backend_event_ptr verified;
    ggml_backend_event_ptr fetched;  // `states_host`

    struct scoped_launcher {
        llama_context & ctx;

        scoped_launcher(llama_context & ctx, decltype(llama_context::launcher) launcher) : ctx(ctx) {
            ctx.launcher = std::move(launcher);
        }

        ~scoped_launcher() { ctx.launcher = nullptr; }
    };

    // the chain picks the tokens itself
    struct without_samplers {
        llama_context & ctx;

        std::map<llama_seq_id, llama_sampler *> samplers;

        explicit without_samplers(llama_context & ctx) : ctx(ctx), samplers(std::exchange(ctx.sampling.samplers, {})) {}

        ~without_samplers() { ctx.sampling.samplers = std::move(samplers); }
    };

    static const char * init_feed(llama_context & ctx, llama_feed & feed) {
        if (ctx.moe_cache) {
            return "experts are cached on the GPU";
        }

        ctx.sched_reserve();
        ctx.synchronize();

        const without_samplers plain(ctx);

        const uint32_t n_seqs = ctx.n_seq_max();

        ctx.graph_reserve(n_seqs, n_seqs, n_seqs, ctx.memory->init_full().get(), /*split_only =*/true);

        return feed.init(ctx.sched.get(), *ctx.gf_res_reserve, ctx.model.tok_embd);
    }

    const char * init_verification(ggml_backend_dev_t dev, int64_t n_vocab) {
        if (const char * obstacle = init_feed(tgt, feed_tgt)) {
            return obstacle;
        }
        if (ggml_backend_get_device(feed_tgt.backend) != dev) {
            return "the draft model is on another GPU";
        }
        if (n_vocab > tgt.model.vocab.n_tokens() || n_vocab > tgt.model.tok_embd->ne[1]) {
            return "the draft model has more tokens than the target";
        }
        return &tgt.model == &dft.model ? nullptr : table_tgt.init(tgt.model, dev);
    }

    bool has_two_tables() const { return !verify_obstacle && &tgt.model != &dft.model; }

    bool allocate(ggml_backend_dev_t dev, int32_t n_steps) {
        const int64_t n_places = n_steps * n_seq_max;

        tensors.reset(ggml_init({ 3 * ggml_tensor_overhead(), nullptr, /*no_alloc =*/true }));

        const auto matrix = [&](int64_t width, int64_t height) {
            return ggml_new_tensor_2d(tensors.get(), GGML_TYPE_F32, width, height);
        };

        embd_dft = matrix(dft.model.tok_embd->ne[0], n_places);
        embd_tgt = has_two_tables() ? matrix(tgt.model.tok_embd->ne[0], n_places) : embd_dft;
        states   = matrix(dft.model.hparams.n_embd_out(), 2 * n_seq_max);

        buf_device.reset(ggml_backend_alloc_ctx_tensors(tensors.get(), feed_dft.backend));

        const size_t states_size = n_rows() * states->nb[1];

        char * host =
            llama_allocate(buf_host, ggml_backend_dev_host_buffer_type(dev), states_size + n_places * sizeof(*ids));
        if (!buf_device || !host) {
            return false;
        }

        states_host = (float *) host;
        ids         = (llama_token *) (host + states_size);

        drafted.reset(ggml_backend_event_new(dev));
        verified.reset(ggml_backend_event_new(dev));
        fetched.reset(ggml_backend_event_new(dev));

        return drafted && verified && fetched;
    }

    int64_t place_of(llama_seq_id seq_id, llama_pos pos) const {
        const auto found = std::find(places.begin(), places.end(), std::pair(seq_id, pos));

        return found == places.end() ? -1 : found - places.begin();
    }

    // queues the choice of the likeliest token of each row, and its lookup, for the places from `at` on
    void pick(const ggml_tensor & logits, int64_t at) const {
        ggml_guess_params greedy = {};
        greedy.top_k             = 1;
        greedy.top_p             = 1.0f;
        greedy.temp              = 1.0f;

        const std::vector<ggml_guess_params> params(GGML_GUESS_MAX_ROWS, greedy);

        for (int64_t first = 0; first < logits.ne[1]; first += GGML_GUESS_MAX_ROWS) {
            const int64_t     n    = std::min<int64_t>(logits.ne[1] - first, GGML_GUESS_MAX_ROWS);
            const ggml_tensor part = rows_of(logits, first, n);

            ggml_tensor embd = rows_of(*embd_dft, at + first, n);
            guess(feed_dft.backend, &part, params.data(), &table_dft.table, ids + at + first, &embd);

            // this comes last: if a tie falls otherwise this time, the target still verifies the token in `ids`
            if (has_two_tables()) {
                embd = rows_of(*embd_tgt, at + first, n);
                guess(feed_dft.backend, &part, params.data(), &table_tgt.table, ids + at + first, &embd);
            }
        }
    }

    // Like decoding on the draft context, but nothing goes to the host and nothing is waited for.
    bool queue_draft(const llama_batch_ext & batch, const std::vector<llama_feed::row> & rows,
                     const std::function<void(const llm_graph_result &, const llama_ubatch &)> & after_ubatch) {
        if (!dft.balloc->init(batch, dft.model.vocab, false)) {
            return false;
        }

        dft.sched_reserve();
        dft.memory_update(false);

        const auto mctx = dft.memory->init_batch(*dft.balloc, dft.cparams.n_ubatch, false);
        if (!mctx || mctx->get_status() != LLAMA_MEMORY_STATUS_SUCCESS) {
            return false;
        }

        const without_samplers plain(dft);

        const scoped_launcher launcher(dft, [&](llm_graph_result & res, const llama_ubatch & ubatch) {
            return feed_dft.upload(dft.sched.get(), res, ubatch, rows, nullptr) ? feed_dft.launch(dft.sched.get()) :
                                                                                  GGML_STATUS_FAILED;
        });

        do {
            const llama_ubatch & ubatch = mctx->get_ubatch();

            dft.n_outputs = after_ubatch ? ubatch.n_tokens : 0;

            ggml_status status;

            const llm_graph_result * res = dft.process_ubatch(
                ubatch, is_mtp ? LLM_GRAPH_TYPE_DECODER_MTP : LLM_GRAPH_TYPE_DEFAULT, mctx.get(), status);

            dft.n_outputs = 0;

            if (!res) {
                return false;
            }
            if (after_ubatch) {
                after_ubatch(*res, ubatch);
            }
        } while (mctx->next());

        return true;
    }
};

llama_chain * llama_chain_init(llama_context * tgt, llama_context * dft, int32_t n_steps, const char ** obstacle) {
    auto chain = std::make_unique<llama_chain>(*tgt, *dft);

    *obstacle = chain->init(n_steps);

    return *obstacle ? nullptr : chain.release();
}

void llama_chain_free(llama_chain * chain) {
    delete chain;
}

const char * llama_chain_verify_obstacle(const llama_chain * chain) {
    return chain->verify_obstacle;
}

int32_t llama_chain_draft(llama_chain * chain, const llama_batch_ext * batch, int32_t n_steps) {
    return chain->draft(*batch, n_steps);
}

void llama_chain_forget(llama_chain * chain) {
    chain->forget();
}

llama_token llama_chain_token(llama_chain * chain, llama_seq_id seq_id, llama_pos pos) {
    return chain->token(seq_id, pos);
}

int32_t llama_chain_verify(llama_chain * chain, const llama_batch_ext * batch) {
    return chain->verify(*batch);
}

bool llama_chain_catch_up(llama_chain * chain, const llama_batch_ext * batch) {
    return chain->catch_up(*batch);
}

int32_t llama_chain_n_rows(const llama_chain * chain) {
    return chain->n_rows();
}

const float * llama_chain_state(llama_chain * chain, int32_t i) {
    return chain->state(i);
}
