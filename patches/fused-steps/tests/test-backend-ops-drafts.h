// Cases for test-backend-ops.cpp: the steps that take several tokens of each of several sequences. They build on
// test-backend-ops-steps.h.

// The graph is that of llama.cpp. Sequence i starts from row from[i] of the caches, and ends in cell 1 + i.
struct test_step_delta_net : public test_step {
    static constexpr int64_t S = 128;

    const std::string          pattern;
    const int64_t              n_heads_k;
    const int64_t              n_heads_v;
    const int64_t              n_tokens;
    const int64_t              n_slots;
    const std::vector<int32_t> from;
    const int64_t              n_idle;  // the last of from only change their cells

    test_step_delta_net(std::string pattern, int64_t n_heads_k, int64_t n_heads_v, int64_t n_tokens, int64_t n_slots,
                        std::vector<int32_t> from, int64_t n_idle = 0) :
        pattern(pattern), n_heads_k(n_heads_k), n_heads_v(n_heads_v), n_tokens(n_tokens), n_slots(n_slots), from(from),
        n_idle(n_idle) {}

    std::string op_desc(ggml_tensor *) override { return "STEP_DELTA_NET"; }

    std::string vars() override {
        std::string rows;
        for (const int32_t row : from) {
            rows += (rows.empty() ? "" : " ") + std::to_string(row);
        }
        return VARS_TO_STR7(pattern, n_heads_k, n_heads_v, n_tokens, n_slots, rows, n_idle);
    }

    double max_nmse_err() override { return 1e-6; }

    bool has(const char * word) const { return pattern.find(word) != std::string::npos; }

    int64_t n_seqs() const { return from.size() - n_idle; }

    int64_t n_cells() const { return from.size() + 2; }

    int64_t n_kept() const { return std::min(n_tokens, n_slots); }

    // With "clear", row 2 is zeroed first.
    ggml_tensor * fetch(ggml_context * ctx, ggml_tensor * cache, ggml_tensor * rows) {
        const int64_t size = cache->ne[0];
        const size_t  nb   = cache->nb[1];

        expand(ggml_fill_inplace(ctx, ggml_view_1d(ctx, cache, has("clear") ? size : 0, 2 * nb), 0.0f));

        ggml_tensor * all  = ggml_get_rows(ctx, cache, rows);
        ggml_tensor * used = expand(ggml_view_2d(ctx, all, size, n_seqs(), nb, 0));

        expand(ggml_cpy(ctx, ggml_view_2d(ctx, all, size, n_idle, nb, n_seqs() * nb),
                        ggml_view_2d(ctx, cache, size, n_idle, nb, (1 + n_seqs()) * nb)));
        return used;
    }

    void store_windows(ggml_context * ctx, ggml_tensor * cache, ggml_tensor * inputs) {
        const int64_t  channels = inputs->ne[1];
        const size_t * nb       = inputs->nb;
        const size_t   row      = cache->nb[1];

        if (n_slots == 1) {
            expand(ggml_cpy(ctx, ggml_view_3d(ctx, inputs, 3, channels, n_seqs(), nb[1], nb[2], n_tokens * nb[0]),
                            ggml_view_2d(ctx, cache, cache->ne[0], n_seqs(), row, row)));
            return;
        }

        ggml_tensor * order = ggml_scale_bias(ctx, ggml_arange(ctx, 0.0f, n_slots, 1.0f), -1.0f, n_slots - 1);
        order =
            ggml_view_1d(ctx, ggml_cast(ctx, order, GGML_TYPE_I32), n_kept(), (n_slots - n_kept()) * sizeof(int32_t));

        expand(ggml_set_rows(
            ctx, ggml_view_4d(ctx, cache, 3, n_slots, channels, n_seqs(), n_cells() * row, 3 * nb[0], row, row),
            ggml_view_4d(ctx, inputs, 3, n_kept(), channels, n_seqs(), nb[0], nb[1], nb[2],
                         (n_tokens + 1 - n_kept()) * nb[0]),
            order));
    }

    // Two projections with these widths. With "joined" they are the parts of one, as some files have them.
    std::array<ggml_tensor *, 2> projections(ggml_context * ctx, int64_t a, int64_t b, int64_t rows) {
        const auto floats = [&](int64_t n) { return uniform(ctx, GGML_TYPE_F32, { n, rows, n_seqs() }); };
        if (!has("joined")) {
            return { floats(a), floats(b) };
        }
        ggml_tensor * both = floats(a + b);

        const auto part = [&](int64_t n, int64_t first) {
            return ggml_view_3d(ctx, both, n, rows, n_seqs(), both->nb[1], both->nb[2], first * sizeof(float));
        };
        return { part(a, 0), part(b, a) };
    }

    // With "repeat", adjacent value heads share a key head, and have their gates together, as in Qwen3-Next.
    ggml_tensor * layer(ggml_context * ctx, ggml_tensor * rows) {
        const int64_t channels = (2 * n_heads_k + n_heads_v) * S;
        const int64_t group    = has("repeat") ? n_heads_v / n_heads_k : n_heads_v;

        ggml_tensor * windows = uniform(ctx, GGML_TYPE_F32, { 3 * channels, n_cells() * n_slots });
        ggml_tensor * states  = uniform(ctx, GGML_TYPE_F32, { S * S * n_heads_v, n_cells() * n_slots });

        const auto [qkv, z]      = projections(ctx, channels, S * n_heads_v, n_tokens);
        const auto [beta, alpha] = projections(ctx, group, group, n_heads_v / group * n_tokens);

        ggml_tensor * inputs = ggml_reshape_3d(ctx, fetch(ctx, windows, rows), 3, channels, n_seqs());
        inputs               = ggml_concat(ctx, inputs, ggml_transpose(ctx, qkv), 0);
        store_windows(ctx, windows, inputs);

        ggml_tensor * state = ggml_reshape_4d(ctx, fetch(ctx, states, rows), S, S, n_heads_v, n_seqs());
        ggml_tensor * mixed = ggml_silu(ctx, ggml_ssm_conv(ctx, inputs, uniform(ctx, GGML_TYPE_F32, { 4, channels })));

        const auto heads = [&](ggml_tensor * t, int64_t first, int64_t n) {
            return ggml_view_4d(ctx, t, S, n, n_tokens, n_seqs(), S * sizeof(float), t->nb[1], n_tokens * t->nb[1],
                                first * S * sizeof(float));
        };
        const auto key = [&](int64_t first) {
            ggml_tensor * t = ggml_rms_norm(ctx, heads(mixed, first, n_heads_k), 1e-6f / S);

            t = ggml_scale(ctx, t, 1.0f / sqrtf(S));
            if (has("repeat")) {
                t = ggml_reshape_4d(ctx, t, S, 1, n_heads_k, n_tokens * n_seqs());
                t = ggml_repeat_4d(ctx, t, S, group, n_heads_k, n_tokens * n_seqs());
                t = ggml_reshape_4d(ctx, t, S, n_heads_v, n_tokens, n_seqs());
            }
            return t;
        };
        const auto gate = [&](ggml_tensor * t) { return ggml_reshape_4d(ctx, t, 1, n_heads_v, n_tokens, n_seqs()); };

        ggml_tensor * decay = ggml_softplus(ctx, bias(ctx, ggml_cont_3d(ctx, alpha, n_heads_v, n_tokens, n_seqs())));
        decay               = ggml_mul(ctx, decay, uniform(ctx, GGML_TYPE_F32, { n_heads_v }, -1.5f, -0.1f));

        ggml_tensor * net = ggml_gated_delta_net(ctx, key(0), key(n_heads_k), heads(mixed, 2 * n_heads_k, n_heads_v),
                                                 gate(decay), gate(ggml_sigmoid(ctx, beta)), state, n_slots);

        const auto slots = [&](ggml_tensor * t, int64_t slot_rows, size_t offset) {
            return ggml_view_3d(ctx, t, states->ne[0], n_seqs(), n_kept(), states->nb[1], slot_rows * states->nb[1],
                                offset);
        };
        expand(ggml_cpy(ctx, slots(net, n_seqs(), n_tokens * n_seqs() * net->nb[1]),
                        slots(states, n_cells(), states->nb[1])));

        ggml_tensor * opened =
            has("sigmoid") ? ggml_sigmoid(ctx, heads(z, 0, n_heads_v)) : ggml_silu(ctx, heads(z, 0, n_heads_v));
        ggml_tensor * result = check(ggml_mul(ctx, norm(ctx, heads(net, 0, n_heads_v)), opened));

        // all the rows, since no other may change
        check(ggml_cont(ctx, windows));
        check(ggml_cont(ctx, states));
        return result;
    }

    // two layers share the counts and the gather
    ggml_tensor * build_step(ggml_context * ctx) override {
        ggml_tensor * rows  = exact(ctx, GGML_TYPE_I32, { int64_t(from.size()) }, from);
        ggml_tensor * first = layer(ctx, rows);

        return ggml_add(ctx, first, layer(ctx, rows));
    }
};

static void add_step_delta_net_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    const auto delta_net = [&](const char * pattern, int64_t n_heads_k, int64_t n_heads_v, int64_t n_tokens,
                               int64_t n_slots, std::vector<int32_t> from, int64_t n_idle = 0) {
        cases.emplace_back(new test_step_delta_net(pattern, n_heads_k, n_heads_v, n_tokens, n_slots, from, n_idle));
    };

    for (const int32_t from : { 0, 1 }) {
        delta_net("plain", 16, 32, 1, 1, { from });
        delta_net("plain", 3, 9, 1, 1, { from });
        delta_net("plain", 5, 5, 1, 1, { from });
    }
    for (const int64_t n_tokens : { 1, 2, 3, 4, 5, 8, 9 }) {
        delta_net("plain", 1, 3, n_tokens, 1, { 1, 2, 3 });
        delta_net("plain", 1, 3, n_tokens, 4, { 7 });              // rolled back
        delta_net("joined", 2, 4, n_tokens, 3, { 11, 2, 8 });      // and some of several
        delta_net("joined sigmoid", 1, 2, n_tokens, 8, { 6, 1 });  // which swap their cells too
    }
    for (const int64_t n_tokens : { 1, 3 }) {
        delta_net("plain", 1, 3, n_tokens, 1, { 2, 3, 4, 5, 1 });      // a cycle
        delta_net("plain", 1, 3, n_tokens, 2, { 1, 1, 4, 9 });         // forks, one from a snapshot
        delta_net("clear", 1, 3, n_tokens, 1, { 2, 2, 3, 2 });         // new sequences
        delta_net("clear", 1, 3, n_tokens, 2, { 4, 1, 10, 2, 3 }, 2);  // idle ones make room
        delta_net("joined repeat", 2, 6, n_tokens, 2, { 2, 1, 3 });
    }
    delta_net("plain", 16, 48, 4, 4, { 10 });

    // more blocks than a card runs at once
    std::vector<int32_t> crowd(67);
    for (size_t i = 0; i < crowd.size(); ++i) {
        crowd[i] = 1 + (i % 2 ? i : 5 * i % crowd.size());
    }
    delta_net("plain", 2, 6, 1, 1, crowd);
}

// Drafts on caches that are too long, or with too many tokens, for each token to read the cache for itself.
static void add_draft_attention_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    const auto attention = [&](const std::string & pattern, auto... sizes) {
        cases.emplace_back(new test_step_attention("draft " + pattern, sizes...));
    };
    constexpr ggml_type F16 = GGML_TYPE_F16;
    constexpr ggml_type Q8  = GGML_TYPE_Q8_0;
    constexpr ggml_type Q4  = GGML_TYPE_Q4_0;

    for (const int length : { 0, 61, 3300 }) {
        attention("mrope norm gate rows", F16, F16, 256, 12, 2, length, 1, 8);
        attention("neox yarn sinks window", F16, Q8, 64, 24, 2, length, 1, 5);
        attention("neox norm softcap", F16, Q8, 128, 5, 1, length, 3, 7);
        attention("hadamard gate rows", Q4, Q4, 256, 6, 1, length, 2, 5);
        attention("neox hadamard", Q8, Q8, 128, 4, 2, length, 1, 6);
        attention("hadamard sinks", Q4, Q4, 64, 9, 3, length, 1, 7);
        attention("plain", Q8, F16, 128, 2, 2, length, 1, 5);
    }
    attention("mrope norm gate rows", F16, F16, 256, 24, 4, 9000, 1, 4);
    attention("sharp", F16, Q8, 128, 32, 8, 9000, 1, 2);  // later scores exceed the first by far
    attention("hadamard gate window", Q4, Q4, 256, 24, 4, 14000, 1, 3);
    attention("mrope norm gate", F16, F16, 256, 6, 1, 16500, 2, 1);  // the same kernel takes single tokens here
    attention("neox rows", F16, Q8, 64, 4, 2, 700, 35, 2);
}

static void add_draft_test_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    add_step_delta_net_cases(cases);
    add_draft_attention_cases(cases);
}
