#pragma once

#include "common.cuh"

#include <memory>
#include <vector>

// Memory that is free again when its last holder has gone. By then every kernel that uses it is in the stream.
class batch_scratch {
  public:
    using buffer = std::shared_ptr<ggml_cuda_pool_alloc<char>>;
    using holder = std::vector<buffer>;

    explicit batch_scratch(ggml_backend_cuda_context & ctx) : ctx(ctx) {}

    // the pool takes memory back in the reverse order
    ~batch_scratch() {
        while (!buffers.empty()) {
            buffers.pop_back();
        }
    }

    // What is held for long should be snug, and so not keep a much larger buffer from others.
    template <typename T>
    T * take(holder & held, const size_t count, const bool snug = false) {
        return (T *) held.emplace_back(find(count * sizeof(T), snug))->get();
    }

  private:
    buffer find(const size_t size, const bool snug) {
        const buffer * best = nullptr;
        for (const buffer & b : buffers) {
            if (b.use_count() == 1 && b->actual_size >= size && (!best || b->actual_size < (*best)->actual_size)) {
                best = &b;
            }
        }
        if (best && (!snug || (*best)->actual_size <= 2 * size + 4096)) {
            return *best;
        }
        while (!buffers.empty() && buffers.back().use_count() == 1) {
            buffers.pop_back();  // outgrown
        }
        return buffers.emplace_back(std::make_shared<ggml_cuda_pool_alloc<char>>(ctx.pool(), size));
    }

    ggml_backend_cuda_context & ctx;
    holder                      buffers;
};
