#pragma once

#include "server-fast-paths.h"
#include "speculative-chain.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

// Queues a whole round of speculation before it waits for the device. The batch is built with placeholders for the
// drafted tokens, and they are replaced while the device verifies the real ones.
//
// Slot and Batch are the server's own types, which no header declares.
template <typename Slot, typename Batch>
class server_chain {
  public:
    server_chain(std::vector<Slot> & slots, Batch & batch) : slots(slots), batch(batch) {}

    void init(llama_context * context, common_speculative * speculative, const common_params_speculative & params) {
        ctx   = context;
        spec  = speculative;
        chain = nullptr;
        drafting.clear();

        if (!spec || !params.draft.ctx_dft) {
            return;
        }

        const char * obstacle = "LLAMA_CHAIN_DRAFTS=0";
        if (server_fast_paths::setting("LLAMA_CHAIN_DRAFTS") != 0) {
            chain = common_speculative_chain(spec, params, &obstacle);
        }

        if (server_fast_paths::log("chain-drafts", obstacle)) {
            verifies = server_fast_paths::log("chain-verification", llama_chain_verify_obstacle(chain));
        }
    }

    bool enabled() const { return chain != nullptr; }

    // in place of common_speculative_draft
    void draft(const std::vector<Slot *> & asking) {
        if (chain) {
            // forget the last draft, since n-grams may serve all slots this time
            llama_chain_forget(chain);
            drafting = asking;
        }

        common_speculative_draft(spec);

        if (!verifies || !only_generates()) {
            settle();
        }
    }

    // in place of llama_process
    int32_t launch() {
        // an error has dropped the batch that the placeholders were for
        if (!only_generates()) {
            drafting.clear();
        }

        return drafting.empty() ? llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.view.get()) :
                                  llama_chain_verify(chain, batch.view.get());
    }

    // `off` is where the view begins in the batch
    void on_launch(int32_t off, bool launched) {
        if (settle()) {
            batch.render(off, batch.view.size());
        }

        caught_up.reset();
        if (chain && launched && only_generates()) {
            caught_up = common_speculative_process(spec, batch.view);
        }
    }

    // in place of common_speculative_process
    bool catch_up() { return caught_up ? *caught_up : common_speculative_process(spec, batch.view); }

  private:
    std::vector<Slot> & slots;
    Batch &             batch;

    llama_context *      ctx   = nullptr;
    common_speculative * spec  = nullptr;
    llama_chain *        chain = nullptr;

    bool verifies = false;  // the target can start on tokens that the host has not seen

    std::vector<Slot *> drafting;  // those that may hold placeholders

    std::optional<bool> caught_up;  // if that was tried right after the launch, whether it worked

    bool only_generates() const {
        return std::all_of(slots.begin(), slots.end(), [](const Slot & slot) {
            return !slot.is_processing() || (slot.state == decltype(slot.state)::SLOT_STATE_GENERATING &&
                                             !slot.audio_stream && slot.inp_embd.empty());
        });
    }

    // Waits for the drafts, and puts them wherever their placeholders are by now. Returns whether there may have been
    // any.
    bool settle() {
        for (Slot * slot : drafting) {
            llama_tokens & draft = slot->spec_draft;

            const llama_pos pos0 = common_speculative_get_draft_params(spec, slot->id).pos0;

            for (size_t i = 0; i < draft.size(); ++i) {
                if (const llama_token id = llama_chain_token(chain, slot->id, pos0 + 1 + i); id != LLAMA_TOKEN_NULL) {
                    draft[i] = id;
                    SRV_DBG("draft from %d has token %d\n", pos0, id);
                }
            }

            if (!slot->spec_i_batch.empty()) {
                for (size_t i = 0; i < draft.size(); ++i) {
                    batch.tokens[slot->spec_i_batch[i + 1]].token = draft[i];
                }
                slot->prompt.tokens.keep_first(slot->prompt.n_tokens() - draft.size());
                slot->prompt.tokens.insert(draft);
            }
        }

        return !std::exchange(drafting, {}).empty();
    }
};
