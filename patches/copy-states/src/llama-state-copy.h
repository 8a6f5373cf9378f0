#pragma once

// staging API, like llama-ext.h

#include "llama.h"

#include <vector>

// a stretch of a tensor, and its place in a saved state
struct llama_state_part {
    ggml_tensor * tensor;
    size_t        offset;
    size_t        size;
    uint8_t *     host;
};

// Copies the parts, which are in the order of their places, to the host with several threads.
// Returns false, having done nothing, unless they are large and on CUDA devices. env: LLAMA_STATE_COPY_THREADS
LLAMA_API bool llama_state_copy(const std::vector<llama_state_part> & parts);

// the same for what llama_io_write_host has noted
template <typename Info>
bool llama_state_copy(const std::vector<Info> & infos, uint8_t * base) {
    std::vector<llama_state_part> parts;
    for (const Info & info : infos) {
        parts.push_back({ info.tensor, info.offset, info.size, base + info.data_offset });
    }
    return llama_state_copy(parts);
}
