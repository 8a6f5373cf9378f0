// Cases like those of test-backend-ops-steps.h, for Mamba-2.

struct test_step_mamba : public test_step {
    const int64_t head;
    const int64_t n_heads;
    const int64_t n_groups;
    const int64_t state;
    const bool    normed;
    const int     from;  // the row of the old state; the new one goes to row 1

    test_step_mamba(int64_t head, int64_t n_heads, int64_t n_groups, int64_t state, bool normed, int from) :
        head(head), n_heads(n_heads), n_groups(n_groups), state(state), normed(normed), from(from) {}

    std::string op_desc(ggml_tensor *) override { return "STEP_MAMBA"; }

    std::string vars() override { return VARS_TO_STR6(head, n_heads, n_groups, state, normed, from); }

    double max_nmse_err() override { return 1e-6; }

    ggml_tensor * build_layer(ggml_context * ctx, ggml_tensor * row) {
        const int64_t inner    = head * n_heads;
        const int64_t channels = inner + 2 * n_groups * state;

        const auto floats = [&](std::vector<int64_t> ne) { return uniform(ctx, GGML_TYPE_F32, ne); };
        const auto part   = [&](ggml_tensor * x, int64_t first, int64_t ne0, int64_t ne1) {
            return ggml_view_2d(ctx, x, ne0, ne1, ne0 * sizeof(float), first * sizeof(float));
        };
        const auto store = [&](ggml_tensor * x, ggml_tensor * cache) {
            results.push_back(expand(ggml_cpy(ctx, x, part(cache, cache->ne[0], cache->ne[0], 1))));
        };

        ggml_tensor * windows   = floats({ 3 * channels, 3 });
        ggml_tensor * states    = floats({ inner * state, 3 });
        ggml_tensor * projected = ggml_sin(ctx, floats({ inner + channels + n_heads }));

        ggml_tensor * past   = ggml_reshape_2d(ctx, ggml_get_rows(ctx, windows, row), 3, channels);
        ggml_tensor * window = ggml_concat(ctx, past, ggml_transpose(ctx, part(projected, inner, channels, 1)), 0);
        store(ggml_view_2d(ctx, window, 3, channels, window->nb[1], sizeof(float)), windows);

        ggml_tensor * mixed = ggml_silu(ctx, bias(ctx, ggml_ssm_conv(ctx, window, floats({ 4, channels }))));
        ggml_tensor * x     = part(mixed, 0, head, n_heads);
        ggml_tensor * dt    = bias(ctx, ggml_cont(ctx, part(projected, inner + channels, n_heads, 1)));

        ggml_tensor * scan = ggml_ssm_scan(ctx, ggml_reshape_4d(ctx, states, state, head, n_heads, 3), x, dt,
                                           uniform(ctx, GGML_TYPE_F32, { 1, n_heads }, -2.0f, -0.1f),
                                           part(mixed, inner, state, n_groups),
                                           part(mixed, inner + n_groups * state, state, n_groups), row, 1);
        store(part(scan, inner, inner * state, 1), states);

        ggml_tensor * y = ggml_add(ctx, part(scan, 0, head, n_heads), ggml_mul(ctx, x, floats({ 1, n_heads })));

        y = ggml_reshape_2d(ctx, ggml_swiglu_split(ctx, ggml_cont(ctx, part(projected, 0, head, n_heads)), y),
                            inner / n_groups, n_groups);
        return check(normed ? ggml_mul(ctx, ggml_rms_norm(ctx, y, 1e-5f), floats({ inner / n_groups, n_groups })) : y);
    }

    // two layers share the counts
    ggml_tensor * build_step(ggml_context * ctx) override {
        ggml_tensor * row   = exact<int32_t>(ctx, GGML_TYPE_I32, { 1 }, { from });
        ggml_tensor * first = build_layer(ctx, row);

        return ggml_add(ctx, first, build_layer(ctx, row));
    }
};

static void add_step_mamba_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    for (int from : { 1, 2 }) {
        cases.emplace_back(new test_step_mamba(64, 64, 8, 128, true, from));
        cases.emplace_back(new test_step_mamba(80, 16, 1, 128, true, from));
        cases.emplace_back(new test_step_mamba(48, 24, 4, 256, false, from));
    }
}
