#pragma once

#include "ggml-cpp.h"
#include "ggml-guess.h"
#include "llama.h"

#include <vector>

class llm_graph_result;

// staging API, like llama-ext.h

// From now on this draft context may compute the logits of only an eighth of its tokens, and give the others -inf.
// That takes a copy of their rows of the output matrix. Returns why it cannot be done, or null.
LLAMA_API const char * llama_narrow_init(llama_context * dft, const llama_context * tgt);

// Makes the tokens of a prompt, or a sampled one, candidates. With `afresh`, all earlier candidates are forgotten
// first.
LLAMA_API void llama_narrow_admit(llama_context * dft, const llama_token * prompt, size_t n_tokens, bool afresh);

// Call before drafting for `n_seqs` sequences. Makes the shortlists of the target's last batch candidates.
LLAMA_API void llama_narrow_update(llama_context * dft, llama_context * tgt, int32_t n_seqs);

// The rows of an output matrix that a draft is likely to pick.
//
// The first half are those of the lowest ids, which tokenizers give to frequent tokens. The others are a cache of the
// tokens that were candidates lately. A hand goes round these, and replaces the first that was not since it last came.
class llama_narrow_head {
  public:
    bool in_use = false;

    // `logits` are those of a graph that has just been split
    const char * init(ggml_backend_t backend, const ggml_tensor * logits, size_t size_max);

    void reset();

    bool is_fresh() const { return was_reset; }

    // returns whether the token was new
    bool admit(llama_token token);

    // queues the copies that bring the device up to date
    void flush();

    // Sets `in_use` for the next draft, and returns whether that has changed.
    bool choose(bool has_candidates, int32_t n_seqs);

    size_t n_cached() const { return matrix->ne[1] / 2; }

    // makes a new graph use these rows, if they are in use
    void amend(llm_graph_result & res) const;

  private:
    enum presence : uint8_t { ABSENT, PRESENT, RECENT };

    ggml_backend_t      backend = nullptr;
    ggml_backend_copy_t copy    = nullptr;

    ggml_context_ptr        tensors;
    ggml_backend_buffer_ptr buf_device;
    ggml_backend_buffer_ptr buf_host;

    const ggml_tensor * whole  = nullptr;
    ggml_tensor *       matrix = nullptr;
    ggml_tensor *       ids    = nullptr;  // of its rows

    llama_token * ids_host = nullptr;

    std::vector<presence> tokens;
    std::vector<int64_t>  stale;  // rows that the device has yet to copy

    bool    was_reset = false;  // and the device does not know yet
    int64_t hand      = 0;
    int32_t n_against = 0;  // drafts in a row for which `in_use` was the wrong choice
};
