// Holds the GPU's shortlists against a sort, and its copies against the logits, bit for bit.
// Prints the number of rows, and of those that got no list. A wrong list is fatal.

#include "ggml-cpp.h"
#include "ggml-shortlist.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

static std::mt19937 rng(1);

enum kind { PLAIN, NEGATIVE, HOLES, NEIGHBOURS, ONE_THREAD, TINY, ALL_EQUAL, N_KINDS };

static void fill(float * row, int n_vocab, int kind) {
    std::normal_distribution<float> normal(kind == NEGATIVE ? -30.0f : 0.0f, kind == TINY ? 1e-39f : 3.0f);

    for (int id = 0; id < n_vocab; ++id) {
        row[id] = kind == ALL_EQUAL ? 1.0f : normal(rng);
        row[id] += (kind == NEIGHBOURS && id >= n_vocab - 300) || (kind == ONE_THREAD && id % 1024 == 5) ? 20.0f : 0.0f;
        if (kind == HOLES && rng() % 8 == 0) {
            row[id] = std::vector{ NAN, -NAN, -INFINITY }[rng() % 3];
        }
    }
}

static void check(const ggml_shortlist & list, const float * row, int n_vocab) {
    std::vector<int> ids;
    for (int id = 0; id < n_vocab; ++id) {
        if (!std::isnan(row[id])) {
            ids.push_back(id);
        }
    }

    GGML_ASSERT(list.n >= std::min<int64_t>(GGML_SHORTLIST_MIN, ids.size()) && list.n <= (int64_t) ids.size());
    std::partial_sort(ids.begin(), ids.begin() + list.n, ids.end(),
                      [&](int a, int b) { return row[a] > row[b] || (row[a] == row[b] && a < b); });

    for (int i = 0; i < list.n; ++i) {
        GGML_ASSERT(list.tokens[i].id == ids[i] && list.tokens[i].logit == row[ids[i]]);
    }
}

int main() {
    ggml_backend_load_all();

    ggml_backend_dev_t     dev = ggml_backend_dev_by_name("CUDA0");
    const ggml_backend_ptr backend(ggml_backend_dev_init(dev, nullptr));

    const auto shortlist = (ggml_backend_shortlist_t) ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(dev), "ggml_backend_shortlist");

    int n_checked = 0, n_empty = 0;
    for (const int n_vocab : { 1, 127, 1000, 4096, 8193, 50257, 151936, 262147 }) {
        for (const int n_rows : { 1, 2 * (int) N_KINDS }) {
            const ggml_context_ptr ctx(ggml_init({ 4096, nullptr, true }));

            ggml_tensor * logits = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, n_vocab, n_rows);
            ggml_tensor * copy   = ggml_dup_tensor(ctx.get(), logits);

            const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(ctx.get(), backend.get()));
            const ggml_backend_buffer_ptr pinned(ggml_backend_buft_alloc_buffer(ggml_backend_dev_host_buffer_type(dev),
                                                                                n_rows * sizeof(ggml_shortlist)));
            ggml_backend_buffer_clear(pinned.get(), 0x55);

            auto * lists = (ggml_shortlist *) ggml_backend_buffer_get_base(pinned.get());

            std::vector<float> given(n_vocab * n_rows), copied(given.size());
            for (int i = 0; i < n_rows; ++i) {
                fill(&given[i * n_vocab], n_vocab, i % N_KINDS);
            }

            ggml_backend_tensor_set(logits, given.data(), 0, ggml_nbytes(logits));
            shortlist(backend.get(), (const float *) logits->data, n_vocab, n_rows, (float *) copy->data, lists);
            ggml_backend_synchronize(backend.get());
            ggml_backend_tensor_get(copy, copied.data(), 0, ggml_nbytes(copy));
            GGML_ASSERT(memcmp(given.data(), copied.data(), ggml_nbytes(copy)) == 0);

            for (int i = 0; i < n_rows; ++i, ++n_checked) {
                if (lists[i].n == 0 && i % N_KINDS == ALL_EQUAL) {
                    n_empty++;
                } else {
                    check(lists[i], &given[i * n_vocab], n_vocab);
                }
            }
        }
    }
    printf("%d %d\n", n_checked, n_empty);
}
