#include "step-states.h"

#include <algorithm>
#include <tuple>

struct gather_states_step : fused_step {
    state_gather_args args = {};

    // the steps that follow read their states early
    bool must_finish() const override { return true; }

    void launch(ggml_backend_cuda_context & ctx, bool) const override { ggml_cuda_gather_states(ctx, args); }
};

static bool step_same_cells(const state_cells & a, const state_cells & b) {
    return std::tie(a.rows, a.first, a.n_seqs, a.n_cells, a.slot_rows, a.zeroed) ==
           std::tie(b.rows, b.first, b.n_seqs, b.n_cells, b.slot_rows, b.zeroed);
}

// The row of its cache at which a view begins, or -1.
static int64_t step_row_of(const ggml_tensor * view) {
    return view->view_offs % view->view_src->nb[1] == 0 ? int64_t(view->view_offs / view->view_src->nb[1]) : -1;
}

// Whether t has this shape, and these strides in bytes wherever they count.
static bool step_has_layout(const ggml_tensor * t, const int64_t (&ne)[4], const size_t (&nb)[4]) {
    for (int i = 0; i < 4; ++i) {
        if (t->ne[i] != ne[i] || (ne[i] > 1 && t->nb[i] != nb[i])) {
            return false;
        }
    }
    return t->type == GGML_TYPE_F32;
}

// Finds the nodes, and the cells as far as they do not depend on the kind of store.
static bool step_match_cache(const step_graph & graph, const ggml_tensor * t, const int64_t n_seqs,
                             const ggml_tensor * last, step_state & match) {
    const ggml_tensor * fetch = graph.find(step_root(t), GGML_OP_GET_ROWS);
    if (!fetch || t->data != fetch->data || !graph.floats(t, fetch->ne[0] * n_seqs) || !ggml_is_matrix(fetch) ||
        fetch->ne[1] > STATE_CELLS_MAX || !graph.constant(fetch->src[1]) || !ggml_is_contiguous(fetch->src[1])) {
        return false;
    }

    const ggml_tensor * cache = step_root(fetch->src[0]);
    if (!graph.lasting(cache) || cache->type != GGML_TYPE_F32 || !ggml_is_matrix(cache) ||
        !ggml_are_same_shape(cache, fetch->src[0]) || !ggml_is_contiguous(fetch->src[0]) ||
        (uintptr_t(cache->data) | cache->nb[1]) % 16 != 0) {
        return false;
    }

    const std::vector<const ggml_tensor *> users = graph.users(cache, last);

    const auto writes = [&](const ggml_tensor * node) { return node->view_src == cache; };

    const bool clears = users.front()->op == GGML_OP_FILL;
    const bool idles  = fetch->ne[1] > n_seqs;
    if (int(users.size()) != 2 + clears + idles || users[clears] != fetch ||
        graph.writes(cache) != 1 + clears + idles ||
        std::count_if(users.begin(), users.end(), writes) != graph.writes(cache)) {
        return false;
    }
    match.clear = clears ? users.front() : nullptr;
    match.fetch = fetch;
    match.idle  = idles ? users[clears + 1] : nullptr;
    match.store = users.back();

    state_cells & cells = match.cells;

    cells.rows      = (const int32_t *) fetch->src[1]->data;
    cells.first     = step_row_of(match.store);
    cells.n_seqs    = n_seqs;
    cells.n_cells   = fetch->ne[1];
    cells.slot_rows = cache->ne[1];
    cells.zeroed    = clears ? step_row_of(match.clear) : -1;
    cells.gathered  = clears || cells.n_cells > 1;

    if (clears && (ggml_nelements(match.clear) != cache->ne[0] || ggml_get_op_params_f32(match.clear, 0) != 0.0f ||
                   cells.zeroed < cells.first || cells.zeroed >= cells.first + cells.n_cells)) {
        return false;
    }
    if (idles) {
        const ggml_tensor * from = match.idle->src[0];

        if (match.idle->op != GGML_OP_CPY || !ggml_is_contiguous(match.idle) ||
            step_row_of(match.idle) != cells.first + n_seqs || from->view_src != fetch || step_row_of(from) != n_seqs ||
            !graph.floats(from, fetch->ne[0] * (cells.n_cells - n_seqs))) {
            return false;
        }
    }
    return cells.first >= 0;
}

static bool step_match_slots(step_state & match, const int64_t n_slots, const size_t slot_bytes) {
    const size_t row_bytes = match.store->view_src->nb[1];

    match.n_slots         = n_slots;
    match.cells.slot_rows = slot_bytes / row_bytes;
    return slot_bytes % row_bytes == 0 && match.cells.first + match.cells.n_cells <= match.cells.slot_rows;
}

// A copy to whole rows, slot by slot.
static bool step_match_copy(step_state & match) {
    const ggml_tensor * store = match.store;
    const ggml_tensor * cache = store->view_src;

    const int64_t n_slots = store->ne[2];

    return store->op == GGML_OP_CPY &&
           step_has_layout(store, { cache->ne[0], match.cells.n_seqs, n_slots, 1 },
                           { sizeof(float), cache->nb[1], store->nb[2], 0 }) &&
           step_match_slots(match, n_slots, n_slots > 1 ? store->nb[2] : cache->nb[2]);
}

bool step_match_state(const step_graph & graph, const ggml_tensor * t, const int64_t n_seqs, const ggml_tensor * last,
                      step_state & match) {
    return step_match_cache(graph, t, n_seqs, last, match) && step_match_copy(match) &&
           graph.floats(match.store->src[0], ggml_nelements(match.store));
}

// Whether t counts down to 0.
static bool step_is_countdown(const step_graph & graph, const ggml_tensor * t) {
    const ggml_tensor * cast = step_root(t);
    if (cast->op != GGML_OP_CPY || cast->type != GGML_TYPE_I32 || graph.writes(cast) > 0 || !ggml_is_vector(t) ||
        !ggml_is_contiguous(t) || t->view_offs + ggml_nbytes(t) != ggml_nbytes(cast)) {
        return false;
    }

    const ggml_tensor * turned = graph.find(cast->src[0], GGML_OP_SCALE);
    const ggml_tensor * range  = turned ? graph.find(turned->src[0], GGML_OP_ARANGE) : nullptr;

    return range && ggml_get_op_params_f32(range, 0) == 0.0f && ggml_get_op_params_f32(range, 2) == 1.0f &&
           ggml_get_op_params_f32(turned, 0) == -1.0f && ggml_get_op_params_f32(turned, 1) == range->ne[0] - 1;
}

bool step_match_window(const step_graph & graph, const ggml_tensor * concat, const ggml_tensor * last,
                       step_state & match) {
    const int64_t width    = concat->src[0]->ne[0];
    const int64_t n_tokens = concat->src[1]->ne[0];
    const int64_t channels = concat->ne[1];
    const int64_t n_seqs   = concat->ne[2];

    if (ggml_get_op_params_i32(concat, 0) != 0 || !step_match_cache(graph, concat->src[0], n_seqs, last, match)) {
        return false;
    }

    const ggml_tensor * store = match.store;
    const ggml_tensor * tails = store->src[0];
    const size_t *      nb    = concat->nb;

    if (store->op == GGML_OP_SET_ROWS) {
        // the windows of the last tokens, each of which begins one input after the one before
        if (!step_is_countdown(graph, store->src[1]) ||
            !step_has_layout(tails, { width, tails->ne[1], channels, n_seqs }, { nb[0], nb[0], nb[1], nb[2] }) ||
            !step_has_layout(store, { width, store->ne[1], channels, n_seqs },
                             { nb[0], store->nb[1], width * nb[0], store->view_src->nb[1] }) ||
            !step_match_slots(match, tails->ne[1], tails->ne[1] > 1 ? store->nb[1] : store->view_src->nb[2])) {
            return false;
        }
    } else if (!step_match_copy(match) ||
               !step_has_layout(tails, { width, channels, n_seqs, 1 }, { nb[0], nb[1], nb[2], 0 })) {
        return false;
    }
    return tails->view_src == concat && match.n_slots <= n_tokens &&
           tails->view_offs == (n_tokens + 1 - match.n_slots) * nb[0];
}

bool step_may_use_states(const step_graph & graph, const step_states states, const ggml_tensor * last,
                         const std::initializer_list<const ggml_tensor *> inputs) {
    const step_state & any = **states.begin();

    std::vector<const ggml_tensor *> fetches;
    std::vector<const ggml_tensor *> ends = { last };
    for (const step_state * state : states) {
        if (!step_same_cells(state->cells, any.cells) || state->n_slots != any.n_slots) {
            return false;
        }
        fetches.push_back(state->fetch);
        ends.insert(ends.end(), { state->idle, state->store });
    }
    return graph.only_feed(fetches, ends, last, inputs);
}

static void step_gather(step_plan & plan, const step_state & state) {
    const auto has_room = [&](const std::unique_ptr<fused_step> & step) {
        const auto * other = step->position == 0 ? dynamic_cast<gather_states_step *>(step.get()) : nullptr;

        return other && step_same_cells(other->args.cells, state.cells) &&
               other->args.n_caches < STATE_CELLS_MAX_CACHES;
    };
    const auto found = std::find_if(plan.added().begin(), plan.added().end(), has_room);

    auto & step =
        found != plan.added().end() ? static_cast<gather_states_step &>(**found) : plan.add<gather_states_step>(0);
    if (step.args.n_caches == 0) {
        step.args.cells = state.cells;
        plan.read(step, step.args.cells.rows, state.fetch->src[1]);
    }
    step.args.caches[step.args.n_caches++] = step_cache_of(state);
}

void step_use_states(step_plan & plan, fused_step & step, state_cells & cells, const step_states states) {
    const step_state & any = **states.begin();

    cells = any.cells;
    plan.read(step, cells.rows, any.fetch->src[1]);

    for (const step_state * state : states) {
        for (const ggml_tensor * node : { state->clear, state->idle, state->store }) {
            if (node) {
                plan.replace(node);
            }
        }
        if (cells.gathered) {
            step_gather(plan, *state);
        }
    }
}

state_cache step_cache_of(const step_state & state) {
    const ggml_tensor * cache = state.store->view_src;

    return { (float *) cache->data, size_t(cache->ne[0]) };
}
