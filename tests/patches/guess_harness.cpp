// Holds the GPU's guess against llama.cpp's own samplers, and its lookup against the CPU's, bit for bit.
// Prints the number of guesses and of wrong ones; a wrong lookup or a token out of range is fatal.

#include "ggml-alloc.h"
#include "ggml-cpp.h"
#include "llama-ahead.h"

#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

static std::mt19937 rng(1);

static std::vector<float> noise(size_t count, float spread) {
    std::vector<float> values(count);
    std::normal_distribution<float> normal(0.0f, spread);
    for (float & value : values) {
        value = normal(rng);
    }
    return values;
}

// Makes up the samplers for one row, and returns the token that llama.cpp picks with them.
static llama_token sample(const float * logits, int n_vocab, ggml_guess_params & params) {
    params       = {};
    params.top_k = std::vector{ 1, 2, 40, 40, GGML_GUESS_MAX_TOP_K }[rng() % 5];
    params.top_p = std::vector{ 0.3f, 0.95f, 1.0f }[rng() % 3];
    params.min_p = std::vector{ 0.0f, 0.05f, 0.5f }[rng() % 3];
    params.temp  = std::vector{ 0.1f, 0.8f, 3.0f }[rng() % 3];

    std::vector<llama_token_data> all;
    for (llama_token id = 0; id < n_vocab; ++id) {
        all.push_back({ id, logits[id], 0.0f });
    }
    for (int wanted = rng() % 2 * GGML_GUESS_MAX_BANNED; params.n_banned < wanted; ++params.n_banned) {
        llama_token_data * best = all.data();
        for (auto & token : all) {
            best = token.logit > best->logit ? &token : best;
        }
        params.banned[params.n_banned] = best->id;
        best->logit = -INFINITY;
    }

    llama_sampler * dist = llama_sampler_init_dist(rng());
    params.draw = llama_sampler_dist_peek(dist);

    llama_token_data_array array = { all.data(), all.size(), -1, false };
    for (llama_sampler * sampler : { llama_sampler_init_top_k(params.top_k), llama_sampler_init_top_p(params.top_p, 0),
                                     llama_sampler_init_min_p(params.min_p, 0), llama_sampler_init_temp(params.temp), dist }) {
        llama_sampler_apply(sampler, &array);
        llama_sampler_free(sampler);
    }
    return array.data[array.selected].id;
}

int main(int, char ** argv) {
    ggml_backend_load_all_from_path(argv[1]);
    ggml_backend_dev_t device = ggml_backend_dev_by_name("CUDA0");
    GGML_ASSERT(device);
    ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    const auto guess = (ggml_backend_guess_t) ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_guess");

    constexpr int n_embd = 512, n_distinct = 61;
    int n_cases = 0, n_guesses = 0, n_wrong = 0;

    for (int t = 0; t < GGML_TYPE_COUNT; ++t) {
        const auto type = (ggml_type) t;
        if (!ggml_guess_supports_type(type)) {
            continue;
        }
        const int n_vocab = std::vector{ 200, 8192, 50257, 151936, 262144 }[n_cases % 5];
        const int n_rows  = std::vector{ 1, 3, GGML_GUESS_MAX_ROWS }[n_cases++ % 3];

        ggml_context_ptr host(ggml_init({ 4096, nullptr, true })), gpu(ggml_init({ 4096, nullptr, true }));
        ggml_tensor * table  = ggml_new_tensor_2d(host.get(), type, n_embd, n_vocab);
        ggml_tensor * ids    = ggml_new_tensor_1d(host.get(), GGML_TYPE_I32, n_rows);
        ggml_tensor * logits = ggml_new_tensor_2d(gpu.get(), GGML_TYPE_F32, n_vocab, n_rows);
        ggml_tensor * embd   = ggml_new_tensor_2d(gpu.get(), GGML_TYPE_F32, n_embd, n_rows);
        ggml_backend_buffer_ptr pinned(ggml_backend_alloc_ctx_tensors_from_buft(host.get(), ggml_backend_dev_host_buffer_type(device)));
        ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(gpu.get(), backend.get()));

        const auto row = [&](int id) { return (char *) table->data + id * table->nb[1]; };
        ggml_quantize_chunk(type, noise(n_distinct * n_embd, 0.1f).data(), table->data, 0, n_distinct, n_embd, nullptr);
        for (int id = n_distinct; id < n_vocab; ++id) {
            memcpy(row(id), row(id % n_distinct), table->nb[1]);
        }

        for (int round = 0; round < 16; ++round) {
            std::vector<float> values = noise(n_vocab * n_rows, 1.0f + round % 4);
            const bool hopeless = round >= 13;
            if (hopeless) {
                values.assign(values.size(), std::vector{ 0.0f, -INFINITY, NAN }[round - 13]);
            }
            for (int i = 0; round % 3 == 0 && i < 150; ++i) {
                values[round % 2 ? n_vocab - 1 - i : i] += 9.0f;  // real models favour neighbouring tokens
            }

            std::vector<ggml_guess_params> params(n_rows, { 0, {}, 40, 0.95f, 0.05f, 0.8f, 0.5f });
            std::vector<llama_token> expected(n_rows);
            for (int i = 0; !hopeless && i < n_rows; ++i) {
                expected[i] = sample(&values[i * n_vocab], n_vocab, params[i]);
            }

            std::vector<float> found(n_embd * n_rows), wanted(n_embd);
            ggml_backend_tensor_set(logits, values.data(), 0, ggml_nbytes(logits));
            guess(backend.get(), logits, params.data(), table, (int32_t *) ids->data, embd);
            ggml_backend_synchronize(backend.get());
            ggml_backend_tensor_get(embd, found.data(), 0, ggml_nbytes(embd));

            for (int i = 0; i < n_rows; ++i) {
                const llama_token id = ((const int32_t *) ids->data)[i];
                GGML_ASSERT(id >= 0 && id < n_vocab);
                n_guesses += !hopeless;
                n_wrong   += !hopeless && id != expected[i];

                if (type == GGML_TYPE_F32) {
                    memcpy(wanted.data(), row(id), table->nb[1]);
                } else {
                    ggml_get_type_traits(type)->to_float(row(id), wanted.data(), n_embd);
                }
                if (memcmp(wanted.data(), &found[i * n_embd], embd->nb[1]) != 0) {
                    GGML_ABORT("the GPU looks up other bits in %s", ggml_type_name(type));
                }
            }
        }
    }
    printf("%d %d\n", n_guesses, n_wrong);
}
