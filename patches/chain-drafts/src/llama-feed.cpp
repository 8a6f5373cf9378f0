#include "llama-feed.h"

#include "llama-batch.h"
#include "llama-graph.h"

#include <algorithm>
#include <cstring>
#include <typeinfo>

static constexpr size_t ALIGN = 256;

// on the host; both are null if any other input may depend on the tokens
struct token_inputs {
    const ggml_tensor * tokens = nullptr;
    const ggml_tensor * state  = nullptr;
};

static token_inputs token_inputs_of(const llm_graph_result & res) {
    token_inputs found;

    for (const auto & ptr : res.inputs) {
        const llm_graph_input_i & input = *ptr;

        if (typeid(input) == typeid(llm_graph_input_embd) && !found.tokens) {
            found.tokens = static_cast<const llm_graph_input_embd &>(input).tokens;
        } else if (typeid(input) == typeid(llm_graph_input_embd_h) && !found.tokens) {
            const auto & pair = static_cast<const llm_graph_input_embd_h &>(input);

            found = { pair.tokens, pair.h };
        } else if (!llama_ignores_tokens(input)) {
            return {};
        }
    }

    return found;
}

// adds a copy, as part of the last if it goes on from there
static void append(std::vector<ggml_copy> & copies, void * dst, const void * src, size_t size) {
    if (!copies.empty()) {
        ggml_copy & last = copies.back();
        if ((char *) last.dst + last.size == dst && (const char *) last.src + last.size == src) {
            last.size += size;
            return;
        }
    }
    copies.push_back({ dst, src, size });
}

const char * llama_feed::obstacle(ggml_backend_sched_t sched, const llm_graph_result & res) const {
    const auto [tokens, state] = token_inputs_of(res);

    if (!tokens) {
        return "this architecture has an input that may depend on the token";
    }
    if (const char * of_splits = ggml_backend_sched_upload_ahead_obstacle(sched)) {
        return of_splits;
    }
    if (!llama_embd_input_of(sched, tokens, table)) {
        return "the host does more for a step than look up the token";
    }

    bool takes_state = false;
    for (const ggml_backend_sched_input & in : llama_inputs_of(sched, tokens)) {
        takes_state |= in.input == state;
    }

    return state && !takes_state ? "this architecture takes its hidden state in parts" : nullptr;
}

const char * llama_feed::init(ggml_backend_sched_t sched, const llm_graph_result & res,
                              const ggml_tensor * token_table) {
    table   = token_table;
    backend = res.get_logits() ? ggml_backend_sched_get_tensor_backend(sched, res.get_logits()) : nullptr;

    ggml_backend_dev_t dev = backend ? ggml_backend_get_device(backend) : nullptr;
    ggml_backend_reg_t reg = dev ? ggml_backend_dev_backend_reg(dev) : nullptr;

    copy_kernel = reg ? (ggml_backend_copy_t) ggml_backend_reg_get_proc_address(reg, "ggml_backend_copy") : nullptr;
    if (!copy_kernel || !ggml_backend_dev_host_buffer_type(dev)) {
        return "the model does not run on a CUDA device";
    }

    for (stage & each : stages) {
        each.done.reset(ggml_backend_event_new(dev));
        if (!each.done) {
            return "the backend has no events";
        }
    }

    return obstacle(sched, res);
}

char * llama_feed::next_stage(size_t size) {
    stage & next = stages[n_launched % stages.size()];

    ggml_backend_event_synchronize(next.done.get());

    if (next.buffer && ggml_backend_buffer_get_size(next.buffer.get()) >= size) {
        return (char *) ggml_backend_buffer_get_base(next.buffer.get());
    }

    if (size >= too_large) {
        return nullptr;
    }

    // pinning is slow, and a mask grows with the context
    ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(ggml_backend_get_device(backend));

    char * base = llama_allocate(next.buffer, pinned, std::max<size_t>(2 * size, 1 << 20));
    if (!base) {
        next.buffer.reset();
        too_large = size;
    }
    return base;
}

bool llama_feed::upload(ggml_backend_sched_t sched, const llm_graph_result & res, const llama_ubatch & ubatch,
                        const std::vector<row> & rows, ggml_backend_event_t ready) {
    if (obstacle(sched, res)) {
        return false;
    }

    const auto [tokens, state] = token_inputs_of(res);
    const auto inputs          = llama_inputs_of(sched, tokens);

    size_t size = 0;
    for (const ggml_backend_sched_input & in : inputs) {
        size += GGML_PAD(ggml_nbytes(in.input), ALIGN);
    }

    if (ggml_backend_sched_compute_first_splits(sched) != GGML_STATUS_SUCCESS) {
        return false;
    }

    char * const stage = next_stage(size);
    size_t       used  = 0;

    std::vector<ggml_copy> copies;
    std::vector<ggml_copy> of_device;

    for (const ggml_backend_sched_input & in : inputs) {
        // the one input that is not early holds the embeddings
        const bool   by_rows   = !in.early || in.input == state;
        const size_t n_parts   = by_rows ? ubatch.n_tokens : 1;
        const size_t part_size = ggml_nbytes(in.input) / n_parts;

        for (size_t i = 0; i < n_parts && part_size > 0; ++i) {
            const row &  source = rows[ubatch.data->batch_idxs[i]];
            const void * src    = !by_rows ? nullptr : in.early ? source.state : source.embd;
            const size_t offset = i * part_size;
            const char * own    = (const char *) in.input->data + offset;

            if (src) {
                append(of_device, (char *) in.copy->data + offset, src, part_size);
            } else if (stage) {
                append(copies, (char *) in.copy->data + offset, memcpy(stage + used + offset, own, part_size),
                       part_size);
            } else {
                ggml_backend_tensor_set_async(backend, in.copy, own, offset, part_size);
            }
        }
        used += GGML_PAD(ggml_nbytes(in.input), ALIGN);
    }

    // no more memory could be pinned
    if (!stage) {
        ggml_backend_synchronize(backend);
    }

    // what comes from the host need not wait
    if (ready) {
        copy(copies);
        copies.clear();
        ggml_backend_event_wait(backend, ready);
    }
    copies.insert(copies.end(), of_device.begin(), of_device.end());
    copy(copies);

    return true;
}

ggml_status llama_feed::launch(ggml_backend_sched_t sched) {
    ggml_backend_event_record(stages[n_launched++ % stages.size()].done.get(), backend);

    return ggml_backend_sched_compute_last_split(sched);
}

void llama_feed::copy(const std::vector<ggml_copy> & copies) const {
    if (!copies.empty()) {
        copy_kernel(backend, copies.data(), copies.size());
    }
}
