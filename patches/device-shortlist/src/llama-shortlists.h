#pragma once

#include "ggml-cpp.h"
#include "ggml-shortlist.h"
#include "llama.h"

#include <utility>
#include <vector>

// staging API, like llama-ext.h

// From now on the logits stay on the device, and only a shortlist of each row comes to the host. llama_get_logits and
// llama_get_logits_ith fetch the rows that they return. This takes some memory. Returns why it cannot be done, or null.
// `on_host` makes a context without a device act so, which gains nothing and is meant for tests.
LLAMA_API const char * llama_shortlists_init(llama_context * ctx, bool on_host);

// The shortlist of the ith output, or null if its logits are on the host. Call llama_synchronize first.
LLAMA_API const ggml_shortlist * llama_get_shortlist_ith(llama_context * ctx, int32_t i);

// The rows of a batch's logits that have not come to the host.
//
// They are put aside on the device, since the next micro-batch, or the inputs of a prepared step, may overwrite them.
class llama_shortlists {
  public:
    const char * init(ggml_backend_t backend, bool on_host, int32_t n_vocab, int32_t n_rows);

    // forgets the last batch
    void clear();

    // Queues that the `n` rows of `logits` become the outputs from `first` on. If not, the caller has to copy them.
    bool keep(ggml_backend_t source, const ggml_tensor * logits, int64_t first, int64_t n);

    // Exchanges two outputs. If not, the caller has to exchange their rows on the host too.
    bool swap(size_t i, size_t j);

    // The rest need the backend to have finished the batch.

    const ggml_shortlist * get(size_t i) const { return is_kept(i) ? &lists[places[i]] : nullptr; }

    // of all rows that were kept, whether or not they have been fetched since
    std::pair<const ggml_shortlist *, const ggml_shortlist *> all() const { return { lists, lists + n_kept }; }

    // Copies up to `n_max` logits of the row that one of these is from, and returns how many. It counts as no fetch.
    size_t peek(const ggml_shortlist * list, float * host, size_t n_max) const;

    // lets nothing that was kept or fetched so far bear on later batches
    void start_afresh() { n_kept = n_fetched = n_pause = 0; }

    // `host` has room for all outputs
    void fetch(float * host, size_t first, size_t n);

  private:
    ggml_backend_t           backend   = nullptr;
    ggml_backend_shortlist_t shortlist = nullptr;

    ggml_backend_buffer_ptr buf_lists;
    ggml_backend_buffer_ptr buf_aside;

    ggml_shortlist * lists = nullptr;
    ggml_tensor      aside = {};

    std::vector<int32_t> places;  // of each output, in `lists` and `aside`; -1 if it is on the host

    // Rows come sooner all together than one by one. So after a batch that needed most of them, this many are not kept.
    static constexpr int32_t N_PAUSE = 16;

    int32_t n_kept    = 0;  // rows of this batch
    int32_t n_fetched = 0;
    int32_t n_pause   = 0;

    bool is_kept(size_t i) const { return i < places.size() && places[i] >= 0; }
};
