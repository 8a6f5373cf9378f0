// Holds the GPU's guess against the host's samplers, and its lookup and its copies against the CPU's, bit for bit.
// Prints the number of guesses and of wrong ones; a wrong lookup or a token out of range is fatal.

#include "ggml-alloc.h"
#include "ggml-cpp.h"
#include "ggml-guess.h"
#include "llama-peek.h"
#include "race.h"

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
// Some adjust tokens, which are listed in `adjusted`, and some race.
static llama_token sample(const float * given, int n_vocab, ggml_guess_params & params, ggml_sample_adjustment * adjusted) {
    params       = {};
    params.top_k = std::vector{ 1, 2, 40, 40, GGML_GUESS_MAX_TOP_K }[rng() % 5];
    params.top_p = std::vector{ 0.3f, 0.95f, 1.0f }[rng() % 3];
    params.min_p = std::vector{ 0.0f, 0.05f, 0.5f }[rng() % 3];
    params.temp  = std::vector{ 0.1f, 0.8f, 3.0f }[rng() % 3];

    std::vector<float> logits(given, given + n_vocab);
    if (rng() % 2) {
        params.adjusted  = adjusted;
        params.penalties = { 1.3f, 0.2f, -1.5f };
        for (int id = rng() % 3; id < n_vocab; id += 1 + rng() % 30) {
            adjusted[params.n_adjusted] = { id, rng() % 9 ? rng() % 300 / 97.0f : -INFINITY, (int) (rng() % 3), rng() % 3 / -1.3f };
            logits[id] = ggml_sample_adjust(logits[id], adjusted[params.n_adjusted++], params.penalties);
        }
    }
    if (rng() % 2) {
        params.top_k     = 0;
        params.race_seed = (uint64_t) rng() << 21 ^ rng();
        return common_race(logits.data(), n_vocab, params.top_p, params.min_p, params.temp, params.race_seed);
    }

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

// More copies than one launch takes, of odd sizes and at odd addresses, from the host and then within the device.
static void check_copies(ggml_backend_t backend, ggml_backend_copy_t copy) {
    constexpr size_t size = 6 << 20;

    ggml_context_ptr host(ggml_init({ 4096, nullptr, true })), gpu(ggml_init({ 4096, nullptr, true }));
    ggml_tensor * chain[] = { ggml_new_tensor_1d(host.get(), GGML_TYPE_I8, size), ggml_new_tensor_1d(gpu.get(), GGML_TYPE_I8, size),
                              ggml_new_tensor_1d(gpu.get(), GGML_TYPE_I8, size) };
    ggml_backend_buffer_ptr pinned(ggml_backend_alloc_ctx_tensors_from_buft(host.get(), ggml_backend_dev_host_buffer_type(ggml_backend_get_device(backend))));
    ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(gpu.get(), backend));

    memcpy(chain[0]->data, noise(size / sizeof(float), 1.0f).data(), size);
    for (int hop = 0; hop < 2; ++hop) {
        std::vector<ggml_copy> copies;
        for (size_t start = 0, end; start < size; start = end) {
            end = copies.size() == 200 ? size : (start + 3000 + rng() % 3000) & (copies.size() % 2 ? ~15 : ~0);
            copies.push_back({ (char *) chain[hop + 1]->data + start, (char *) chain[hop]->data + start, end - start });
        }
        copy(backend, copies.data(), copies.size());
    }
    ggml_backend_synchronize(backend);

    std::vector<char> found(size);
    ggml_backend_tensor_get(chain[2], found.data(), 0, size);
    GGML_ASSERT(memcmp(found.data(), chain[0]->data, size) == 0);
}

int main(int, char ** argv) {
    ggml_backend_load_all_from_path(argv[1]);
    ggml_backend_dev_t device = ggml_backend_dev_by_name("CUDA0");
    GGML_ASSERT(device);
    ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    const auto guess = (ggml_backend_guess_t) ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_guess");
    const auto copy  = (ggml_backend_copy_t)  ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_copy");
    check_copies(backend.get(), copy);

    constexpr int n_embd = 512, n_distinct = 61;
    int n_cases = 0, n_guesses = 0, n_wrong = 0;

    for (int t = 0; t < GGML_TYPE_COUNT; ++t) {
        const auto type = (ggml_type) t;
        if (!ggml_guess_supports_type(type)) {
            continue;
        }
        const int n_vocab = std::vector{ 200, 8192, 50257, 151936, 262144 }[n_cases % 5];
        const int n_rows  = std::vector{ 1, 3, 19 }[n_cases++ % 3];

        ggml_context_ptr host(ggml_init({ 4096, nullptr, true })), gpu(ggml_init({ 4096, nullptr, true }));
        ggml_tensor * table  = ggml_new_tensor_2d(host.get(), type, n_embd, n_vocab);
        ggml_tensor * ids    = ggml_new_tensor_1d(host.get(), GGML_TYPE_I32, n_rows);
        ggml_tensor * lists  = ggml_new_tensor_2d(host.get(), GGML_TYPE_I8, n_vocab * sizeof(ggml_sample_adjustment), n_rows);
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
            params[0].top_k = n_cases % 2 ? 0 : 40;
            std::vector<llama_token> expected(n_rows);
            for (int i = 0; !hopeless && i < n_rows; ++i) {
                expected[i] = sample(&values[i * n_vocab], n_vocab, params[i], (ggml_sample_adjustment *) lists->data + i * n_vocab);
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
