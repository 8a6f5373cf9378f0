#pragma once

#include "ggml-cpp.h"
#include "ggml-guess.h"
#include "llama.h"

#include <vector>

class llama_shortlists;
class llm_graph_result;

// staging API, like llama-ext.h

// From now on this draft context may compute the logits of only some of its tokens, and give the others -inf.
// That takes a copy of their rows of the output matrix. Returns why it cannot be done, or null.
// `is_forced` says that drafts are accepted whatever their tokens, as in a benchmark with random weights.
LLAMA_API const char * llama_narrow_init(llama_context * dft, const llama_context * tgt, bool is_forced);

// Makes the tokens of a prompt candidates. With `afresh`, all earlier candidates are forgotten first.
LLAMA_API void llama_narrow_admit(llama_context * dft, const llama_token * prompt, size_t n_tokens, bool afresh);

// Call before drafting, with the last token of each sequence. Takes candidates from the target's last batch.
LLAMA_API void llama_narrow_update(llama_context * dft, llama_context * tgt, const llama_token * last, int32_t n_seqs);

// The rows of an output matrix that a draft is likely to pick.
//
// They begin as those of the lowest ids, which tokenizers give to frequent tokens, and an eighth stay so. The others
// are a cache of the tokens that were candidates lately. A hand goes round these, takes a life from each, and replaces
// the first that has none to spare.
//
// A miss is a place at which the target's likeliest token has no row. Where misses persist, the whole matrix drafts.
class llama_narrow_head {
  public:
    bool in_use    = false;
    bool is_forced = false;

    // `logits` are those of a graph that has just been split
    const char * init(ggml_backend_t backend, const ggml_tensor * logits, size_t size_max);

    void reset();

    bool is_fresh() const { return was_reset; }

    // the latest first, and only until they take half of the rows that their sequence can claim
    void admit_text(const llama_token * text, size_t n_tokens);

    // Admits thousands of the likeliest tokens of a whole row of the target's logits.
    void refill(const float * logits, size_t n_logits, int32_t n_seqs);

    // Counts the misses of the target's last batch, and admits the tokens that were likely in it.
    void learn(const llama_shortlists & shortlists, int32_t n_seqs);

    // queues the copies that bring the device up to date
    void flush();

    // Sets `in_use` for the next draft, and returns whether that has changed.
    bool choose(bool has_candidates, int32_t n_seqs);

    // makes a new graph use these rows, if they are in use
    void amend(llm_graph_result & res) const;

  private:
    ggml_backend_t      backend = nullptr;
    ggml_backend_copy_t copy    = nullptr;

    ggml_context_ptr        tensors;
    ggml_backend_buffer_ptr buf_device;
    ggml_backend_buffer_ptr buf_host;

    const ggml_tensor * whole  = nullptr;
    ggml_tensor *       matrix = nullptr;
    ggml_tensor *       ids    = nullptr;  // of its rows

    // in buf_host
    llama_token * ids_host    = nullptr;
    float *       logits_host = nullptr;

    std::vector<uint8_t> lives;  // of each token; 0 if it has no row
    std::vector<int64_t> stale;  // rows that the device has yet to copy

    // scratch, which is kept because the device would wait for its page faults
    std::vector<llama_token> likely;
    std::vector<ggml_copy>   copies;

    bool    was_reset = false;  // and the device does not know yet
    int64_t hand      = 0;
    int32_t n_against = 0;  // drafts in a row for which `in_use` was the wrong choice
    int32_t debt      = 0;  // rises with a miss, and falls with every place
    int32_t n_to_wait = 0;  // drafts until the next refill, while misses persist or cost nothing

    bool has_room(int32_t n_seqs) const;
    bool keeps_missing() const;

    // the vocabularies of a target and its draft may differ at their ends
    bool lacks(llama_token token) const { return (size_t) token < lives.size() && !lives[token]; }

    // Gives the token at least so many lives, depending on whether it has a row. Returns whether it was new.
    bool admit(llama_token token, uint8_t if_new, uint8_t if_present);
};
