#pragma once

#include "../../src/llama-ahead.h"
#include "ggml-guess.h"
#include "sampling.h"
#include "server-ahead.h"
#include "server-overlap.h"
#include "speculative.h"

#include <algorithm>
#include <utility>
#include <vector>

// In an overlapped step, prepares the next one while the device computes, and launches it too while that pays.
//
// After one token of each slot, the device guesses the tokens that will be sampled. After drafts, the host foresees
// them, for the case that the drafts are accepted whole and that the text goes on repeating itself.
template <typename Slot, typename Batch>
class server_run_ahead {
  public:
    server_run_ahead(const std::vector<Slot> & slots, const Batch & batch) : slots(slots), batch(batch) {}

    void init(llama_context * context, const common_params & params, bool overlaps) {
        using paths = server_fast_paths;

        ctx  = context;
        next = common_batch(ctx);

        paths::log("queue-inputs", llama_queue_inputs_obstacle(ctx));

        prepares =
            paths::log("prepare-ahead", paths::setting("LLAMA_SERVER_PREPARE") == 0 ? "LLAMA_SERVER_PREPARE=0" :
                                        !overlaps                                   ? "it needs server-overlap" :
                                        params.speculative.draft.ctx_dft ? "a draft model works between the steps" :
                                        params.sampling.backend_sampling ? "--backend-sampling is set" :
                                                                           llama_prepare_obstacle(ctx));

        const char * of_drafts = paths::setting("LLAMA_SERVER_DRAFT_AHEAD") == 0 ? "LLAMA_SERVER_DRAFT_AHEAD=0" :
                                 !prepares                                       ? "it needs prepare-ahead" :
                                                                                   llama_prepare_draft_obstacle(ctx);

        mode = paths::setting("LLAMA_SERVER_RUN_AHEAD");

        const char * obstacle = mode == 0 ? "LLAMA_SERVER_RUN_AHEAD=0" :
                                !prepares ? "it needs prepare-ahead" :
                                            llama_guess_init(ctx, mode > 0, of_drafts ? 0 : n_foreseen_max(params));
        if (!obstacle && mode < 0 && !server_ahead_balance::can_pay(llama_guess_cost_us(ctx))) {
            obstacle = "copying the recurrent state would cost more than it saves";
        }
        if (!paths::log("run-ahead", obstacle)) {
            mode = 0;
        }

        prepares_drafts = paths::log("draft-ahead", of_drafts);
    }

    // Any task but the next step may change what that step is. Polling must not throw a step away.
    void on_task(const server_task & task, bool is_yielding, bool has_context) {
        const bool harmless = task.type == SERVER_TASK_TYPE_NEXT_RESPONSE || task.type == SERVER_TASK_TYPE_METRICS ||
                              task.type == SERVER_TASK_TYPE_SLOT_GET;

        if (has_context && !is_yielding && !harmless) {
            balance.on_interruption(ggml_time_us());
            draft_balance.on_interruption(ggml_time_us());
            foreseen = false;
            llama_prepare_discard(ctx);
        }
    }

    void before_launch(const server_step & step) {
        // where the step after a draft begins depends on how much of it is accepted
        predictable = step.only_generates && std::all_of(slots.begin(), slots.end(),
                                                         [](const Slot & slot) { return slot.spec_draft.empty(); });

        if (!predictable || batch.size() != next.size()) {
            balance.on_interruption(step.t_start);
        }
        under_way = settle_foresight(step.t_start);
        prepared  = false;
    }

    void on_launch(const server_step & step) {
        if (!step.launched || !step.overlapped) {
            return;
        }
        if (prepares && predictable) {
            prepare_after_tokens();
        } else if (prepares_drafts) {
            prepare_after_drafts();
        }
    }

    void on_end(const server_step & step) {
        const int64_t t_step = step.elapsed();

        if (prepared && !batch_reaches_limit()) {
            balance.on_step(step.t_start + t_step, t_step, llama_guess_cost_us(ctx));
        }
        if (foreseen) {
            // the launch may have waited for a wasted step, or captured a graph
            draft_balance.on_draft_step(step.t_start + t_step, under_way ? 0 : t_step - step.t_launch);
        }
    }

  private:
    const std::vector<Slot> & slots;
    const Batch &             batch;

    llama_context * ctx = nullptr;

    bool prepares        = false;
    bool prepares_drafts = false;
    int  mode            = -1;  // LLAMA_SERVER_RUN_AHEAD: 0 never, 1 whether it pays or not, and even without a device

    common_batch next;

    std::vector<ggml_guess_params> rows;

    server_ahead_balance balance;
    server_ahead_balance draft_balance;

    bool predictable = false;  // the running batch has no drafts
    bool under_way   = false;  // the device had started on it from foreseen tokens
    bool prepared    = false;  // `next` follows a predictable batch
    bool foreseen    = false;  // `next` holds the tokens that are expected after drafts
    bool launched    = false;  // and the device was asked to start on them

    // the longest draft of one slot, or short ones of several
    int32_t n_foreseen_max(const common_params & params) const {
        const int32_t n_draft  = common_speculative_n_max(&params.speculative);
        const int32_t n_ubatch = llama_n_ubatch(ctx);

        return n_draft > 0 ? std::min({ (1 + n_draft) * params.n_parallel, std::max(1 + n_draft, 64), n_ubatch }) : 0;
    }

    bool launches(const server_ahead_balance & account) const { return mode > 0 || (mode < 0 && account.pays()); }

    bool batch_reaches_limit() const {
        return std::any_of(batch.tokens.begin(), batch.tokens.end(),
                           [&](const auto & t) { return slots[t.id_slot].n_remaining() == 1; });
    }

    // How each token of the batch will be sampled, or null if the next step should not be launched from a guess.
    const ggml_guess_params * guess() {
        if (!launches(balance) || batch_reaches_limit()) {
            return nullptr;
        }

        const llama_vocab * vocab = llama_model_get_vocab(llama_get_model(ctx));

        rows.resize(batch.size());
        for (int32_t i = 0; i < batch.size(); ++i) {
            if (!common_sampler_get_guess(slots[batch.tokens[i].id_slot].smpl.get(), vocab, rows[i])) {
                return nullptr;
            }
        }
        return rows.data();
    }

    void prepare_after_tokens() {
        next.clear();
        for (const auto & t : batch.tokens) {
            next.add(t.token, t.pos[0] + 1, t.id_slot, true);
        }
        prepared = llama_prepare_and_guess(ctx, next.get(), guess());
        SRV_DBG("next step prepared = %d\n", prepared);
    }

    // Prepares the step that follows if every draft of the batch is accepted and the next is as long.
    void prepare_after_drafts() {
        foreseen = true;

        next.clear();
        while (next.size() < batch.size()) {
            const auto *  first = &batch.tokens[next.size()];
            const Slot &  slot  = slots[first->id_slot];
            const int32_t n     = 1 + slot.spec_draft.size();

            // the last draft before a limit is shorter
            foreseen &= n > 1 && slot.prompt.n_tokens() + n < slot.n_ctx &&
                        (slot.n_remaining() < 0 || slot.n_remaining() >= 2 * n);

            const llama_tokens expected =
                foreseen ? server_foresee(slot.prompt.tokens.get_text_tokens(), n, n) : llama_tokens();
            foreseen = !expected.empty();

            for (int32_t i = 0; i < n; ++i) {
                next.add(foreseen ? expected[i] : first[i].token, first[i].pos[0] + n, slot.id, true);
            }
        }

        launched = foreseen && launches(draft_balance);

        const bool ready = (launched ? llama_prepare_and_launch : llama_prepare)(ctx, next.get());
        SRV_DBG("step after drafts prepared = %d, launch = %d\n", ready, launched);

        foreseen = foreseen && ready;
    }

    // Books whether the batch is as foreseen, and returns whether the device has started on it.
    bool settle_foresight(int64_t t_now) {
        if (!std::exchange(foreseen, false)) {
            return false;
        }

        const bool right = std::equal(batch.tokens.begin(), batch.tokens.end(), next.tokens.begin(), next.tokens.end(),
                                      [](const auto & t, const auto & u) {
                                          return t.token == u.id && t.pos[0] == u.pos[0] && t.id_slot == u.seq_id;
                                      });
        SRV_DBG("step was foreseen = %d\n", right);

        if (right) {
            draft_balance.on_use(t_now);
        } else {
            draft_balance.on_interruption(t_now);
        }
        return right && launched;
    }
};
