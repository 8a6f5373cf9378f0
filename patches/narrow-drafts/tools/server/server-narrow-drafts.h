#pragma once

#include "../../src/llama-narrow-head.h"
#include "server-chain.h"
#include "server-fast-paths.h"

#include <algorithm>
#include <vector>

// Tells the draft context which tokens it should consider. Slot is the server's own type, which no header declares.
template <typename Slot>
class server_narrow_drafts {
  public:
    explicit server_narrow_drafts(const std::vector<Slot> & slots) : slots(slots) {}

    // `draft` may be null
    template <typename Batch>
    void init(llama_context * target, llama_context * draft, const server_chain<Slot, Batch> & chain,
              bool has_shortlists, bool is_forced) {
        ctx_tgt = target;
        ctx_dft = draft;

        const auto obstacle = [&] {
            return server_fast_paths::setting("LLAMA_NARROW_DRAFTS") == 0 ? "LLAMA_NARROW_DRAFTS=0" :
                   !chain.enabled()                                       ? "it needs chain-drafts" :
                   !has_shortlists                                        ? "it needs device-shortlist" :
                                     llama_narrow_init(ctx_dft, ctx_tgt, is_forced);
        };

        enabled = ctx_dft && server_fast_paths::log("narrow-drafts", obstacle());
    }

    void before_draft(const std::vector<Slot *> & drafting) const {
        if (!enabled) {
            return;
        }

        std::vector<llama_token> last;

        for (const Slot * slot : drafting) {
            if (slot->stats.n_gen <= 1) {
                // so that a request that is served alone gets the same drafts whatever came before it
                const bool alone = std::all_of(slots.begin(), slots.end(), [&](const Slot & other) {
                    return &other == slot || !other.is_processing();
                });

                llama_narrow_admit(ctx_dft, slot->spec_prompt.data(), slot->spec_prompt.size(), alone);
            }
            last.push_back(slot->sampled);
        }

        llama_narrow_update(ctx_dft, ctx_tgt, last.data(), last.size());
    }

  private:
    const std::vector<Slot> & slots;

    llama_context * ctx_tgt = nullptr;
    llama_context * ctx_dft = nullptr;

    bool enabled = false;
};
