#pragma once

// staging API, like llama-ext.h

#include "llama.h"

struct ggml_guess_params;

// Call this between llama_process and the use of its outputs. While the device computes, it does all the work of
// another batch that does not depend on the token ids. If the next batch to be processed differs from this one in
// nothing but those, that work is not done again.
// The batch need never come: the memory loses at most cells that have left a sliding window, and nothing if the batch
// has several tokens of a sequence. Returns false if it cannot be prepared.
LLAMA_API bool llama_prepare(struct llama_context * ctx, const struct llama_batch_ext * batch);

// The same for one token of each sequence, where `guess`, unless null, says for each output of the running batch how it will be sampled.
// The device may then guess the tokens and start on the batch at once. Its work is used only if the batch comes with those very tokens.
LLAMA_API bool llama_prepare_and_guess(struct llama_context * ctx, const struct llama_batch_ext * batch, const struct ggml_guess_params * guess);

// The same, where the caller foresees the tokens. If guessing is allowed, the device may start on the batch as it is.
LLAMA_API bool llama_prepare_and_launch(struct llama_context * ctx, const struct llama_batch_ext * batch);

// Allows guessing, which takes some memory. Returns why this context cannot guess, or null.
// `on_host` makes a context without a device guess the likeliest token, which gains nothing and is meant for tests.
// With a sliding window, a foreseen batch is launched only if it overwrites at most `n_foreseen` cells.
LLAMA_API const char * llama_guess_init(struct llama_context * ctx, bool on_host, int32_t n_foreseen);

// How much longer the device takes for a step that is launched from a guess, since a recurrent state is put aside first.
LLAMA_API int64_t llama_guess_cost_us(const struct llama_context * ctx);

// must be called before any llama_memory function changes the memory between llama_prepare and llama_process
LLAMA_API void llama_prepare_discard(struct llama_context * ctx);

// Why this context cannot prepare its steps, or null. It builds a graph, so ask once.
LLAMA_API const char * llama_prepare_obstacle(struct llama_context * ctx);

// Why this context cannot prepare a batch with several tokens of a sequence, or null. While such a batch is prepared,
// the caller may remove the last tokens of the running one without a discard.
LLAMA_API const char * llama_prepare_draft_obstacle(const struct llama_context * ctx);

// why the uploads of a step's inputs are not queued, or null
LLAMA_API const char * llama_queue_inputs_obstacle(const struct llama_context * ctx);
