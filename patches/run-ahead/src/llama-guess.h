#pragma once

#include "llama.h"

#include "ggml-cpp.h"
#include "ggml-guess.h"
#include "ggml-sched-ahead.h"

#include <vector>

struct llama_batch_ext;
struct llama_model;
class  llama_memory_recurrent;
class  llm_graph_input_i;

// the start of a new buffer of that very type, or null
char * llama_allocate(ggml_backend_buffer_ptr & buf, ggml_backend_buffer_type_t buft, size_t size);

// whether it is known that this input does not depend on the token ids
bool llama_ignores_tokens(const llm_graph_input_i & input);

// what the device's part of the graph needs from the host
std::vector<ggml_backend_sched_input> llama_inputs_of(ggml_backend_sched_t sched, const ggml_tensor * tokens);

// Where the device expects the embeddings. Null unless the host's part of the graph is nothing but their lookup.
ggml_tensor * llama_embd_input_of(ggml_backend_sched_t sched, const ggml_tensor * tokens, const ggml_tensor * table);

// a stretch of a tensor's data
struct llama_span {
    char * data;
    size_t size;

    // what a copy takes, so that the next is aligned
    size_t room() const { return GGML_PAD(size, 16); }
};

// The token embeddings, where a device can read them.
struct llama_token_table {
    ggml_tensor             table = {};
    ggml_backend_buffer_ptr buf_table;

    // returns why it cannot, or null
    const char * init(const llama_model & model, ggml_backend_dev_t dev);
};

// Launches the graph that is running once more, from a guess of the tokens that will be sampled from its logits.
//
// The device idles from the end of one run to the start of the next, and every copy by its DMA engines lengthens that.
// So kernels fetch the inputs and put the logits aside, and those go to the host on a second stream, during the next run.
// The list of adjusted tokens, which may be long, comes up that stream during the run before.
class llama_guess {
public:
    // `recr` is the part of the memory that every run overwrites, if any, and `spans_size` the room for what else one may
    llama_guess(const llama_model & model, llama_memory_recurrent * recr, size_t spans_size) :
        model(model), recr(recr), spans_size(spans_size) {}

    // Each returns why it cannot guess, or null. The second is given a decode graph that has just been split.
    const char * init_on_host();
    const char * init(ggml_backend_sched_t sched, const ggml_tensor * tokens, const ggml_tensor * logits);

    // the time that it takes to put the recurrent state aside
    int64_t cost_us() const { return t_save; }

    // whether to guess for these rows now
    bool wants(ggml_backend_sched_t sched, const ggml_tensor * tokens, const ggml_guess_params * params);

    // whether a run can be queued from tokens that the host has set, and be taken back
    bool takes_foreseen(ggml_backend_sched_t sched, const ggml_tensor * tokens, const std::vector<llama_span> & overwritten) const;

    // Queues the guess and the uploads. The logits are on their way to `logits_host`, or else `send_logits` asks for that.
    // `done` is recorded once the host may read those and the guess, and set the inputs again.
    // Without `params` nothing is guessed: the tokens are foreseen, and the host has computed its part of the graph.
    void queue(ggml_backend_sched_t sched, ggml_tensor * tokens, ggml_tensor * logits, const ggml_guess_params * params,
            const std::vector<llama_span> & overwritten, float * logits_host, bool send_logits, ggml_backend_event_t done);

    bool can_send_logits(const ggml_tensor * logits) const { return side && ggml_nelements(logits) <= aside.ne[0]; }

    // call after `done`
    bool is_right(const llama_batch_ext & batch);

    // queues whatever undoes the run that followed the last guess
    void take_back();

private:
    const llama_model & model;

    llama_memory_recurrent * const recr;

    const size_t spans_size;

    ggml_backend_t       backend = nullptr; // null on the host, like the next two
    ggml_backend_guess_t guess   = nullptr;
    ggml_backend_copy_t  copy    = nullptr;

    ggml_backend_buffer_ptr buf_host;
    ggml_backend_buffer_ptr buf_device;

    llama_token            * ids      = nullptr; // in buf_host
    ggml_sample_adjustment * adjusted = nullptr; // in buf_host, with room for the vocabulary once
    char                   * state    = nullptr; // the recurrent state before the run
    char                   * spans    = nullptr; // and the cells of a sliding window that the run takes

    llama_token_table embeddings;

    ggml_tensor aside  = {}; // the logits, in buf_device
    ggml_tensor listed = {}; // a copy of `adjusted`, in buf_device

    ggml_backend_ptr       side;
    ggml_backend_event_ptr handover; // between `backend` and `side`

    std::vector<ggml_copy> undo;

    int64_t t_save = 0;

    // a wasted step costs as much as dozens of right guesses save, so waste at most one in this many
    static constexpr int32_t N_PAUSE = 64;

    int32_t n_right = 0; // in a row, up to N_PAUSE
    int32_t n_pause = 0;

    std::vector<ggml_tensor *> state_tensors() const;
    size_t                     state_size() const;

    // the copies that put the recurrent state and those spans aside; sets `undo`
    std::vector<ggml_copy> save_state(const std::vector<llama_span> & overwritten);

    int64_t time_save_state();

    // queues the upload of the rows' adjustments, and returns rows that point there
    std::vector<ggml_guess_params> upload_adjustments(const ggml_guess_params * params, int64_t n_rows);

    void run(const std::vector<ggml_copy> & copies) const;
    bool is_pinned(const ggml_tensor * input) const;
    void upload(ggml_backend_sched_t sched, const ggml_tensor * tokens, bool only_early) const;
    void guess_on_host(ggml_tensor * tokens, const float * logits, const ggml_guess_params * params);
};
