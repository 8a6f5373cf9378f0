// A state is saved to memory that is new. Faulting in its pages and pinning them takes twenty times as long as the
// transfer, and the device idles meanwhile. So a few threads each take a share through a buffer that stays pinned.

#include "llama-state-copy.h"

#include "ggml-affinity.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <system_error>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif

static constexpr size_t N_THREADS_MAX = 16;
static constexpr size_t CHUNK         = 1 << 20;   // of each thread's buffer
static constexpr size_t SHARE_MIN     = 2 << 20;   // a huge page
static constexpr size_t PART_MIN      = 64 << 10;  // on average; upstream has a kernel for many small parts

static size_t n_threads_wanted() {
    const char * text = getenv("LLAMA_STATE_COPY_THREADS");

    return text ? std::clamp<long>(atol(text), 0, N_THREADS_MAX) :
                  std::clamp<size_t>(std::thread::hardware_concurrency() / 2, 2, 8);
}

// Null unless the tensor is on a CUDA device, where each thread copies on a stream of its own.
static ggml_backend_buffer_type_t pinned_type_for(const ggml_tensor * tensor) {
    ggml_backend_buffer_t      buffer = tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    ggml_backend_buffer_type_t buft   = buffer ? ggml_backend_buffer_get_type(buffer) : nullptr;
    ggml_backend_dev_t         dev    = buft ? ggml_backend_buft_get_device(buft) : nullptr;
    ggml_backend_reg_t         reg    = dev ? ggml_backend_dev_backend_reg(dev) : nullptr;

    const bool on_cuda =
        reg && strcmp(ggml_backend_reg_name(reg), "CUDA") == 0 && buft == ggml_backend_dev_buffer_type(dev);

    return on_cuda ? ggml_backend_dev_host_buffer_type(dev) : nullptr;
}

// fewer faults, and a quicker release
static void ask_for_huge_pages([[maybe_unused]] uint8_t * begin, [[maybe_unused]] uint8_t * end) {
#ifdef MADV_HUGEPAGE
    const uintptr_t first = GGML_PAD((uintptr_t) begin, SHARE_MIN);
    const uintptr_t last  = (uintptr_t) end / SHARE_MIN * SHARE_MIN;

    if (first < last) {
        madvise((void *) first, last - first, MADV_HUGEPAGE);
    }
#endif
}

// copies whatever has its place between `begin` and `end`
static void copy_share(const std::vector<llama_state_part> & parts, uint8_t * begin, uint8_t * end, uint8_t * pinned) {
    for (const llama_state_part & part : parts) {
        uint8_t * const part_end = std::min(end, part.host + part.size);

        for (uint8_t * host = std::max(begin, part.host); host < part_end;) {
            const size_t size   = std::min<size_t>(CHUNK, part_end - host);
            const size_t offset = part.offset + (host - part.host);

            ggml_backend_tensor_get(part.tensor, pinned, offset, size);
            memcpy(host, pinned, size);
            host += size;
        }
    }
}

bool llama_state_copy(const std::vector<llama_state_part> & parts) {
    static const size_t n_threads_max = n_threads_wanted();

    if (parts.empty() || n_threads_max == 0) {
        return false;
    }

    uint8_t * const begin = parts.front().host;
    uint8_t * const end   = parts.back().host + parts.back().size;

    const size_t size = end - begin;

    if (size < std::max(2 * SHARE_MIN, parts.size() * PART_MIN) ||
        !std::all_of(parts.begin(), parts.end(), [](const auto & part) { return pinned_type_for(part.tensor); })) {
        return false;
    }

    static std::mutex                 mutex;
    const std::lock_guard<std::mutex> lock(mutex);

    // never freed, since the driver may be gone by the time that statics are
    static ggml_backend_buffer_t pinned =
        ggml_backend_buft_alloc_buffer(pinned_type_for(parts[0].tensor), n_threads_max * CHUNK);
    if (!pinned) {
        return false;
    }

    ask_for_huge_pages(begin, end);

    const size_t n_threads = std::min(n_threads_max, size / SHARE_MIN);

    // no two threads fault in the same huge page
    const auto border = [&](size_t i) {
        return i == 0         ? begin :
               i == n_threads ? end :
                                (uint8_t *) (((uintptr_t) begin + size / n_threads * i) / SHARE_MIN * SHARE_MIN);
    };

    const auto work = [&](size_t i) {
        copy_share(parts, border(i), border(i + 1), (uint8_t *) ggml_backend_buffer_get_base(pinned) + i * CHUNK);
    };

    std::vector<std::thread> threads;
    for (size_t i = 1; i < n_threads; ++i) {
        try {
            threads.emplace_back([&, i] {
                ggml_affinity_join();
                work(i);
            });
        } catch (const std::system_error &) {
            work(i);
        }
    }
    work(0);

    for (std::thread & thread : threads) {
        thread.join();
    }

    return true;
}
