#pragma once

// The end of speculative.cpp, whose types no header declares.

#include "speculative-chain.h"

#include <utility>

// Takes over the drafts and the small batches of draft-simple or draft-mtp, and leaves the rest to it.
struct common_speculative_impl_chain : public common_speculative_impl {
    const std::unique_ptr<common_speculative_impl> plain;

    common_speculative_impl_draft_mtp * const mtp;  // the same, or null

    const std::unique_ptr<llama_chain, decltype(&llama_chain_free)> chain;

    const int32_t n_min;

    common_batch batch;

    // for each sequence, the row of the last catch-up that is to become its pending state, or -1
    mutable std::vector<int32_t> row_due;

    common_speculative_impl_chain(std::unique_ptr<common_speculative_impl> impl, llama_chain * chain,
                                  const common_params_speculative_draft & params) :
        common_speculative_impl(impl->type, impl->n_seq, impl->n_max), plain(std::move(impl)),
        mtp(dynamic_cast<common_speculative_impl_draft_mtp *>(plain.get())), chain(chain, llama_chain_free),
        n_min(params.n_min), batch(params.ctx_dft), row_due(n_seq, -1) {}

    void fetch_states() const {
        for (uint32_t seq_id = 0; seq_id < n_seq; ++seq_id) {
            if (const int32_t row = std::exchange(row_due[seq_id], -1); row >= 0) {
                std::copy_n(llama_chain_state(chain.get(), row), mtp->n_embd, mtp->pending_h[seq_id].begin());
            }
        }
    }

    void add(llama_token id, llama_pos pos, llama_seq_id seq_id, bool output) {
        const int32_t idx = batch.add(id, pos, seq_id, output);
        if (mtp) {
            batch.set_embd_state(idx, { mtp->pending_h[seq_id].data(), 1, (size_t) mtp->n_embd });
        }
    }

    void begin(llama_seq_id seq_id, const llama_tokens & prompt) override { plain->begin(seq_id, prompt); }

    bool process(const common_batch & batch_in) override {
        fetch_states();

        const auto & tokens = batch_in.tokens;

        const bool generates = std::all_of(tokens.begin(), tokens.end(), [](const common_batch::token & token) {
            return token.output && token.id != LLAMA_TOKEN_NULL && !token.embd.data;
        });
        if (!generates || tokens.empty() || batch_in.size() > llama_chain_n_rows(chain.get())) {
            return plain->process(batch_in);
        }

        batch.clear();
        for (int32_t i = 0; i < batch_in.size(); ++i) {
            const llama_seq_id seq_id = tokens[i].seq_id;

            add(tokens[i].id, tokens[i].pos[0], seq_id, false);

            if (mtp) {
                if (row_due[seq_id] < 0) {
                    mtp->verify_row0[seq_id] = i;
                }
                mtp->verify_h_rows[seq_id] = i + 1 - mtp->verify_row0[seq_id];
                row_due[seq_id]            = i;
            }
        }

        return llama_chain_catch_up(chain.get(), batch.get());
    }

    void draft(common_speculative_draft_params_vec & dparams) override {
        fetch_states();

        int32_t n_steps = 0;

        batch.clear();
        for (uint32_t seq_id = 0; seq_id < n_seq; ++seq_id) {
            if (const auto & dp = dparams[seq_id]; dp.drafting) {
                add(dp.id_last, dp.pos0, seq_id, true);
                n_steps = std::max(n_steps, dp.n_max > 0 ? std::min(dp.n_max, n_max) : n_max);
            }
        }

        n_steps = llama_chain_draft(chain.get(), batch.get(), n_steps < n_min ? 0 : n_steps);

        for (auto & dp : dparams) {
            if (dp.drafting) {
                dp.result->assign(n_steps, 0);
                dp.result_q = nullptr;
            }
        }
    }

    void accept(llama_seq_id seq_id, uint16_t n_accepted, bool is_other) override {
        if (row_due[seq_id] >= 0) {
            row_due[seq_id] = mtp->verify_row0[seq_id] + std::min<int32_t>(n_accepted, mtp->verify_h_rows[seq_id] - 1);
        } else {
            plain->accept(seq_id, n_accepted, is_other);
        }
    }

    bool get_state(llama_seq_id seq_id, std::vector<uint8_t> & data) const override {
        fetch_states();
        return plain->get_state(seq_id, data);
    }

    void set_state(llama_seq_id seq_id, const std::vector<uint8_t> & data) override {
        fetch_states();
        plain->set_state(seq_id, data);
    }
};

static const char * common_speculative_chain_obstacle(const common_speculative_impl &         impl,
                                                      const common_params_speculative_draft & params) {
    const auto * mtp = dynamic_cast<const common_speculative_impl_draft_mtp *>(&impl);

    return !mtp && impl.type != COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE ? "it needs draft-mtp or draft-simple" :
           impl.n_max < 1                                            ? "--spec-draft-n-max is 0" :
           params.p_min > 0.0f                                       ? "--spec-draft-p-min is set" :
           params.probabilistic                                      ? "drafts are sampled" :
           mtp && mtp->is_mem_shared                                 ? "the MTP block shares the target's cache" :
           mtp && mtp->chain_heads                                   ? "the model has several MTP blocks" :
                                                                       nullptr;
}

llama_chain * common_speculative_chain(common_speculative * spec, const common_params_speculative & params,
                                       const char ** obstacle) {
    // n-gram drafts come first, and a draft model is asked where they have none
    std::unique_ptr<common_speculative_impl> & impl = spec->impls.back();

    *obstacle = common_speculative_chain_obstacle(*impl, params.draft);

    llama_chain * chain =
        *obstacle ? nullptr : llama_chain_init(params.draft.ctx_tgt, params.draft.ctx_dft, impl->n_max, obstacle);
    if (chain) {
        impl = std::make_unique<common_speculative_impl_chain>(std::move(impl), chain, params.draft);
    }

    return chain;
}
