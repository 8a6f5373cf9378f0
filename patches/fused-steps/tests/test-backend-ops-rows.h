// Cases like those of test-backend-ops-steps.h, for runs of small nodes.

#include "small-nodes.h"

struct test_step_rows : public test_step {
    const int seed;

    explicit test_step_rows(int seed) : seed(seed) {}

    std::string op_desc(ggml_tensor *) override { return "STEP_ROWS"; }

    std::string vars() override { return VARS_TO_STR1(seed); }

    // the CPU has a table of halves for GELU
    double max_nmse_err() override { return 1e-4; }

    ggml_tensor * build_step(ggml_context * ctx) override {
        const auto leaf = [&](ggml_type type, std::vector<int64_t> ne) {
            std::vector<int32_t> positions(ne[0]);
            for (size_t i = 0; i < positions.size(); ++i) {
                positions[i] = (5 + 7 * i) % 50;
            }
            return type == GGML_TYPE_I32 ? exact(ctx, type, ne, positions) : uniform(ctx, type, ne);
        };

        const std::vector<ggml_tensor *> kept = small_nodes(ctx, seed, leaf).results(4 + seed % 7);
        for (size_t i = 0; i + 1 < kept.size(); ++i) {
            check(kept[i]);
        }
        return kept.back();
    }
};

static void add_step_rows_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    for (int seed = 0; seed < 120; ++seed) {
        cases.emplace_back(new test_step_rows(seed));
    }
}
