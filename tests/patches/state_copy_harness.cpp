// Copies parts of odd sizes from CUDA0 to the host, and requires every byte to be right and no other to
// change. Prints for each case whether llama_state_copy took it.

#include "ggml-cpp.h"
#include "llama-state-copy.h"

#include <cstdio>
#include <cstring>
#include <random>

static std::mt19937_64 rng(1);

static std::vector<uint8_t> noise(size_t size) {
    std::vector<uint8_t> bytes(size + 8);
    for (size_t i = 0; i < size; i += 8) {
        const uint64_t value = rng();
        memcpy(&bytes[i], &value, 8);
    }
    bytes.resize(size);
    return bytes;
}

static bool copy(ggml_tensor * tensor, size_t n_parts, size_t part_size) {
    std::vector<uint8_t> device = noise(ggml_nbytes(tensor)), host = noise(device.size());
    ggml_backend_tensor_set(tensor, device.data(), 0, device.size());

    std::vector<uint8_t> expected = host;

    std::vector<llama_state_part> parts;
    for (size_t i = 0, place = 0, offset = device.size(); i < n_parts; ++i) {
        const size_t size = i == 1 ? 0 : part_size - rng() % (part_size / 2);

        place += rng() % 13;
        offset -= size + rng() % 5;
        parts.push_back({ tensor, offset, size, &host[place] });
        memcpy(&expected[place], &device[offset], size);
        place += size;
    }

    const bool taken = llama_state_copy(parts);

    GGML_ASSERT(!taken || host == expected);

    return taken;
}

int main() {
    ggml_backend_load_all();

    const ggml_context_ptr ctx(ggml_init({ 4096, nullptr, true }));

    ggml_tensor * tensor = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I8, 24 << 20);

    const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors_from_buft(
        ctx.get(), ggml_backend_dev_buffer_type(ggml_backend_dev_by_name("CUDA0"))));

    for (const auto & [n_parts, part_size] :
         { std::pair(1, 9 << 20), { 7, 3 << 20 }, { 100, 200000 }, { 3, 1 << 20 }, { 2000, 10000 } }) {
        printf("%d", copy(tensor, n_parts, part_size));
    }
}
