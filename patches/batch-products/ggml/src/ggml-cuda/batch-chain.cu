#include "batch-chain.cuh"

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

#include "batch-heads.cuh"

#include <algorithm>
#include <iterator>

static batch_operand batch_floats(const ggml_tensor * x, const int64_t rows_of_token) {
    batch_operand operand = {};
    operand.values        = (const float *) x->data;
    operand.inner         = init_fastdiv_values(rows_of_token);
    operand.inner_stride  = x->ne[1] > 1 ? x->nb[1] / sizeof(float) : 0;
    operand.outer_stride  = x->nb[2] / sizeof(float);
    return operand;
}

// All the heads of a token as one vector.
static batch_operand batch_tokens(const ggml_tensor * x) {
    return batch_floats(x, 1);
}

static batch_addend batch_addend_of(const ggml_tensor * t, const int column = 0) {
    return t ? batch_addend{ (const float *) t->data + column, ggml_nrows(t) > 1 ? int(t->ne[0]) : 0 } : batch_addend{};
}

static batch_activation batch_activation_of(const ggml_tensor * glu) {
    switch (ggml_get_glu_op(glu)) {
        case GGML_GLU_OP_GEGLU:
            return { INFINITY, 0.0f, 1.59576912f, 1.59576912f * 0.044715f };
        case GGML_GLU_OP_SWIGLU_CLAMP:
            return { ggml_get_op_params_f32(glu, 3) };
        case GGML_GLU_OP_SWIGLU_OAI:
            return { ggml_get_op_params_f32(glu, 3), 1.0f, ggml_get_op_params_f32(glu, 2) };
        default:
            return {};
    }
}

// The allocator may have put a result where a node that we pass over had its own. That does no harm if each thread
// overwrites only what it has read.
static bool batch_harmless(const ggml_tensor * result, const ggml_tensor * t) {
    return !t || !batch_overlap(result, t) ||
           (t->data == result->data && ggml_is_contiguous(t) && ggml_nelements(t) == ggml_nelements(result));
}

int batch_chain::run(const int i) {
    switch (nodes[i]->op) {
        case GGML_OP_RMS_NORM:
            return run_norm(i);
        case GGML_OP_ROPE:
            return run_heads(i);
        case GGML_OP_CONT:
            return run_gate(i);
        default:
            return choice.takes(nodes[i]) ? run_product(i) : choice.takes_floats(nodes[i]) ? run_floats(i) : i;
    }
}

int batch_chain::run_norm(const int i) {
    const batch_norm norm = match.norm(i);
    if (!norm.x) {
        return run_gated_norm(i);
    }
    join j;
    j.args.x = batch_floats(norm.x, norm.x->ne[1]);
    return feed(j, norm.readers, norm.next, &norm);
}

int batch_chain::run_gated_norm(const int i) {
    const batch_gated_norm norm = match.gated_norm(i);
    if (!norm.x || (norm.product && waiting.count(norm.product) == 0)) {
        return run_heads(i);
    }
    join j;
    if (norm.product) {
        j = std::move(waiting.extract(norm.product).mapped());
    } else {
        j.args.x = batch_tokens(norm.gate);
    }
    j.args.up        = batch_tokens(norm.x);
    j.args.head_gain = (const float *) norm.gain->data;
    j.args.head_eps  = norm.eps;
    return feed(j, norm.readers, norm.next);
}

int batch_chain::run_gate(const int i) {
    const batch_gate gate = match.gate(i);
    if (!gate.x) {
        return i;
    }
    join j;
    j.args.x         = batch_tokens(gate.heads);
    j.args.gate_head = init_fastdiv_values(gate.heads->ne[0]);
    j.args.gate_gap  = gate.heads->nb[1] / sizeof(float) - gate.heads->ne[0];
    j.args.up        = batch_floats(gate.x, gate.x->ne[1]);
    return feed(j, gate.readers, gate.next);
}

int batch_chain::run_heads(const int i) {
    const batch_heads heads = match.heads(i);
    if (!heads.x || !batch_harmless(heads.result, heads.x)) {
        return i;
    }
    batch_launch_heads(ctx, heads, batch_tokens(heads.x));
    return heads.next;
}

int batch_chain::run_floats(const int i) {
    const ggml_tensor * product = nodes[i];
    const batch_sum     sum     = match.sum(i);

    const bool biased = sum.addend && ggml_nrows(sum.addend) == 1 && !batch_overlap(sum.result, product->src[0]) &&
                        !batch_overlap(sum.result, product->src[1]);

    launch_floats(product, biased ? sum.addend : nullptr, (float *) (biased ? sum.result : product)->data);
    return biased ? sum.next : i + 1;
}

void batch_chain::launch_floats(const ggml_tensor * product, const ggml_tensor * bias, float * dst) {
    const ggml_tensor * weights = product->src[0];

    settle();
    batch_launch_floats(ctx, { (const float *) weights->data, (const float *) product->src[1]->data,
                               batch_addend_of(bias).values, dst, int(weights->ne[0]), int(weights->ne[1]),
                               int(ggml_nrows(product)) });
}

int batch_chain::run_product(const int i) {
    const ggml_tensor * product = nodes[i];
    const ggml_tensor * ids     = product->src[2];

    if (waiting.count(product) == 0) {
        join j;
        j.args.copies = ids && product->src[1]->ne[1] == 1 && ids->ne[0] <= WARP_SIZE ? ids->ne[0] : 1;
        j.args.x      = batch_floats(product->src[1], product->ne[1] / j.args.copies);
        if (ids) {
            route(j, product);
        }
        if (const int next = feed(j, match.readers(product->src[1], ids, i), i); next > i) {
            return next;
        }
    }

    const batch_sum sum = match.sum(i);

    int next = run_glu(match.glu(sum));
    next     = next ? next : run_heads_of(sum);
    next     = next ? next : run_tail(match.tail(sum));
    next     = next ? next : run_tail({ sum, sum.result, sum.next });
    return next ? next : run_tail({ { product, nullptr, product, i + 1 }, product, i + 1 });
}

std::vector<int> batch_chain::readers_of(const batch_glu & glu) const {
    const ggml_tensor * product = glu.gate.product;

    const std::vector<int> readers = match.only_readers(glu.result, product->src[2], glu.next);
    return !readers.empty() && nodes[readers[0]]->src[0]->ne[2] == product->src[0]->ne[2] ? readers :
                                                                                            std::vector<int>();
}

int batch_chain::run_glu(const batch_glu & glu) {
    if (!glu.result || !waiting.count(glu.gate.product) || !waiting.count(glu.up.product)) {
        return 0;
    }
    const std::vector<int> readers = readers_of(glu);
    if (readers.empty() && !(may_write(glu.result, glu.gate) && may_write(glu.result, glu.up))) {
        return 0;
    }

    join j  = read(glu.gate, glu.gate_column);
    join up = read(glu.up, glu.up_column);
    waiting.erase(glu.gate.product);
    waiting.erase(glu.up.product);

    std::move(up.held.begin(), up.held.end(), std::back_inserter(j.held));
    j.args.up         = up.args.x;
    j.args.activation = batch_activation_of(glu.result);
    if (!readers.empty()) {
        return feed(j, readers, glu.next);
    }
    write(j, glu.result);
    return glu.next;
}

int batch_chain::run_heads_of(const batch_sum & sum) {
    const batch_heads heads = match.heads_of(sum);
    if (!heads.x || !may_write(heads.result, sum)) {
        return 0;
    }
    settle();
    batch_launch_heads(ctx, heads, read(sum, 0).args.x);
    waiting.erase(sum.product);
    return heads.next;
}

int batch_chain::run_tail(const batch_tail & tail) {
    const auto harmless = [&](const ggml_tensor * t) { return batch_harmless(tail.result, t); };

    if (!may_write(tail.result, tail.sum) || !harmless(tail.addends[0]) || !harmless(tail.addends[1]) ||
        (tail.weights && batch_overlap(tail.result, tail.weights))) {
        return 0;
    }
    join j = read(tail.sum, 0);
    waiting.erase(tail.sum.product);

    j.args.addends[0] = batch_addend_of(tail.addends[0]);
    j.args.addends[1] = batch_addend_of(tail.addends[1]);
    if (tail.weights) {
        j.args.weights = (const float *) tail.weights->data;
        j.args.choices = tail.weights->ne[1];
        j.routes       = {};
    }
    if (tail.gate) {
        float * gates = scratch.take<float>(j.held, ggml_nelements(tail.gate));
        launch_floats(tail.gate, nullptr, gates);
        j.args.gates = gates;
    }

    const batch_norm norm = j.routes.groups ? batch_norm{} : match.norm(tail.next);
    if (norm.x != tail.result) {
        if (tail.result == tail.sum.result) {
            write_soon(j, tail.sum);
        } else {
            write(j, tail.result);
        }
        return tail.next;
    }
    j.args.dst = (float *) tail.result->data;
    return feed(j, norm.readers, norm.next, &norm);
}

bool batch_chain::may_write(const ggml_tensor * result, const batch_sum & sum) const {
    const bool in_graph = waiting.at(sum.product).args.x.values == sum.product->data;
    const bool by_rows  = sum.result->op != GGML_OP_ADD_ID || !batch_overlap(result, sum.addend);

    return (!in_graph || batch_harmless(result, sum.product)) && batch_harmless(result, sum.addend) && by_rows;
}

batch_chain::join batch_chain::read(const batch_sum & sum, const int column) const {
    join j = waiting.at(sum.product);

    batch_operand & x = j.args.x;
    x.values += column;
    x.first_row = column;
    x.addend    = batch_addend_of(sum.addend, column);
    return j;
}

void batch_chain::write(join & j, const ggml_tensor * result) {
    batch_join_args & args = j.args;

    args.dst      = (float *) result->data;
    args.width    = result->ne[0];
    args.in_place = args.dst == args.x.values && !args.x.addend.values && !args.x.norm.squares && !args.up.values &&
                    !args.weights && !args.gates && !args.addends[0].values;
    if (!args.in_place || args.x.spill || args.x.experts) {
        settle();
        batch_launch_join(ctx, args, ggml_nrows(result));
    }
}

static bool batch_sums_overlap(const batch_sum & written, const batch_sum & other) {
    const auto in_the_way = [&](const ggml_tensor * t) { return t && batch_overlap(written.result, t); };
    return in_the_way(other.product) || in_the_way(other.addend) || in_the_way(other.result);
}

void batch_chain::write_soon(join & j, const batch_sum & sum) {
    if (j.routes.groups || ggml_nrows(sum.result) >= BATCH_JOIN_MANY) {
        return write(j, sum.result);
    }
    const auto clashes = [&](const std::pair<join, batch_sum> & other) {
        return ggml_nrows(other.second.result) != ggml_nrows(sum.result) || batch_sums_overlap(sum, other.second) ||
               batch_sums_overlap(other.second, sum);
    };
    if (unsettled.size() == BATCH_MAX_MATRICES || std::any_of(unsettled.begin(), unsettled.end(), clashes)) {
        settle();
    }
    const batch_operand & x = j.args.x;
    if (x.values != sum.result->data || x.spill || x.addend.values || x.norm.squares) {
        unsettled.emplace_back(std::move(j), sum);
    }
}

void batch_chain::settle() {
    if (unsettled.empty()) {
        return;
    }
    std::vector<batch_finish> finishes;
    for (const auto & [j, sum] : unsettled) {
        finishes.push_back({ j.args.x, (float *) sum.result->data, int(sum.result->ne[0]) });
    }
    batch_launch_finishes(ctx, finishes, ggml_nrows(unsettled[0].second.result));
    unsettled.clear();
}

void batch_chain::route(join & j, const ggml_tensor * product) {
    const ggml_tensor * ids = product->src[2];

    batch_route_args args = {};
    args.ids              = (const int32_t *) ids->data;
    args.token_stride     = ids->nb[1] / sizeof(int32_t);
    args.choices          = init_fastdiv_values(ids->ne[0]);
    args.vectors          = ggml_nrows(product);
    args.experts          = product->src[0]->ne[2];
    args.group_places     = choice.kernel(product).places;

    const int groups = choice.groups(product);
    const int places = groups * args.group_places;

    args.routes.vector_of_place  = scratch.take<int>(j.routes_held, places + 2 * args.vectors + groups + 1, true);
    args.routes.place_of_vector  = args.routes.vector_of_place + places;
    args.routes.expert_of_vector = args.routes.place_of_vector + args.vectors;
    args.routes.expert_of_group  = args.routes.expert_of_vector + args.vectors;
    args.routes.groups           = args.routes.expert_of_group + groups;

    batch_launch_route(ctx, args);
    j.routes = args.routes;
}

batch_chain::input batch_chain::input_for(const join & j, const ggml_tensor * product) {
    input in;

    const char * memory = scratch.take<char>(in.held, choice.input_size(product) + BATCH_INPUT_ALIGN);

    in.data          = (char *) GGML_PAD(uintptr_t(memory), BATCH_INPUT_ALIGN);
    in.result.routes = j.routes;
    if (j.routes.groups) {
        in.result.routes_held    = j.routes_held;
        in.result.args.x.experts = j.routes.expert_of_vector;
    }
    return in;
}

int batch_chain::feed(join & j, const std::vector<int> & readers, const int next, const batch_norm * norm) {
    const ggml_tensor * first  = nodes[readers[0]];
    const int           places = choice.kernel(first).places;

    settle();

    // before the join, so that the products still overlap with it
    if (!spilled) {
        const size_t count = choice.workers * BATCH_MAX_WARPS;

        spilled = scratch.take<int>(spilled_held, count, true);
        CUDA_CHECK(cudaMemsetAsync(spilled, 0, count * sizeof(int), ctx.stream()));
    }

    input in = input_for(j, first);

    j.args.width           = first->src[0]->ne[0];
    j.args.group_places    = init_fastdiv_values(places);
    j.args.place_of_vector = j.routes.place_of_vector;
    j.args.input           = in.data;
    if (norm) {
        batch_late_norm & late = j.args.norm;

        late.pieces     = batch_join_pieces(j.args.width, ggml_nrows(first));
        late.places     = choice.groups(first) * places;
        late.per_column = 1.0f / j.args.width;
        late.eps        = norm->eps;
        late.squares    = scratch.take<float>(in.result.held, late.pieces * late.places, true);

        j.args.gain           = (const float *) norm->gain->data;
        in.result.args.x.norm = late;
    }
    batch_launch_join(ctx, j.args, ggml_nrows(first) / j.args.copies);
    j.held.clear();

    return multiply(in, readers, next);
}

int batch_chain::multiply(const input & in, std::vector<int> readers, const int next) {
    if (const int after = multiply_gated(in, readers, next)) {
        return after;
    }
    while (!readers.empty()) {
        const ggml_type type = nodes[readers[0]]->src[0]->type;

        const auto others = std::stable_partition(readers.begin(), readers.end(),
                                                  [&](const int i) { return nodes[i]->src[0]->type == type; });
        const auto last   = std::min(others, readers.begin() + std::min<size_t>(readers.size(), BATCH_MAX_MATRICES));

        multiply_together(in, { readers.begin(), last }, next);
        readers.erase(readers.begin(), last);
    }
    return next;
}

// Returns 0 unless the readers are the upcoming gate and up of a GLU, which their product can write as the next input.
int batch_chain::multiply_gated(const input & in, const std::vector<int> & readers, int next) {
    if (!match.upcoming(next) || next != readers[0]) {
        return 0;
    }
    const batch_glu glu = match.glu(match.sum(next));
    if (!glu.result) {
        return 0;
    }
    const ggml_tensor * product = glu.gate.product;
    const ggml_tensor * gate    = product->src[0];
    const ggml_tensor * up      = glu.up.product->src[0];

    const std::vector<int> later = readers_of(glu);

    const auto is_bias = [](const batch_sum & sum) {
        return !sum.addend || ggml_nrows(sum.addend) == 1 || sum.result->op == GGML_OP_ADD_ID;
    };
    const bool both_read = product == glu.up.product ? readers.size() == 1 :
                                                       readers.size() == 2 && (nodes[readers[1]] == product ||
                                                                               nodes[readers[1]] == glu.up.product);

    batch_product_args args = product_args(in, product, choice.kernel(product).tile_rows / 2);
    add_matrix(args, up, glu.up_column, glu.result->ne[0]);

    const char * const up_rows = args.matrices[0].weights;

    args.matrices[0].rows = args.tiling.row_tiles = 0;
    add_matrix(args, gate, glu.gate_column, glu.result->ne[0]);
    args.lower_bytes = up_rows - args.matrices[0].weights;

    if (later.empty() || !both_read || gate->type != up->type || gate->nb[2] != up->nb[2] ||
        args.lower_bytes % 16 != 0 || !is_bias(glu.gate) || !is_bias(glu.up) ||
        !choice.completes(product, args.tiling.groups * args.tiling.row_tiles, true)) {
        return 0;
    }

    join        result = in.result;
    const input out    = input_for(result, nodes[later[0]]);

    args.next_input = out.data;
    args.biases[0]  = batch_addend_of(glu.gate.addend, glu.gate_column);
    args.biases[1]  = batch_addend_of(glu.up.addend, glu.up_column);
    args.activation = batch_activation_of(glu.result);
    launch(args, product, true, result);
    result.held.clear();

    return multiply(out, later, glu.next);
}

void batch_chain::multiply_together(const input & in, const std::vector<int> & products, const int next) {
    const ggml_tensor * first = nodes[products[0]];

    batch_product_args args = product_args(in, first, choice.kernel(first).tile_rows);

    batch_scratch::holder sums[BATCH_MAX_MATRICES];
    for (size_t m = 0; m < products.size(); ++m) {
        const ggml_tensor * product = nodes[products[m]];

        add_matrix(args, product->src[0], 0, product->ne[0]);
        args.matrices[m].sums = match.writable(products[m], next) ?
                                    (float *) product->data :
                                    scratch.take<float>(sums[m], ggml_nelements(product));
    }

    join result = in.result;
    launch(args, first, choice.completes(first, args.tiling.groups * args.tiling.row_tiles, false), result);

    for (size_t m = 0; m < products.size(); ++m) {
        join & j = waiting[nodes[products[m]]] = result;
        j.held.insert(j.held.end(), sums[m].begin(), sums[m].end());

        batch_operand & x = j.args.x;
        x.values          = args.matrices[m].sums;
        x.inner           = init_fastdiv_values(1);
        x.outer_stride    = args.matrices[m].rows;
        x.first_tile      = args.matrices[m].first_tile;
    }
}

batch_product_args batch_chain::product_args(const input & in, const ggml_tensor * product, const int tile_rows) const {
    batch_product_args args = {};
    args.routes             = in.result.routes;
    args.input              = in.data;
    args.vectors            = ggml_nrows(product);
    args.columns            = product->src[0]->ne[0];
    args.row_bytes          = product->src[0]->nb[1];
    args.lower_bytes        = 8 * args.row_bytes;
    args.early              = !args.routes.groups;

    args.tiling.tile_rows    = init_fastdiv_values(tile_rows);
    args.tiling.group_places = init_fastdiv_values(choice.kernel(product).places);
    args.tiling.tile_units   = GGML_PAD(args.columns, BATCH_COLUMNS) / BATCH_COLUMNS;
    args.tiling.groups       = choice.groups(product);
    return args;
}

void batch_chain::add_matrix(batch_product_args & args, const ggml_tensor * weights, const int first,
                             const int rows) const {
    batch_matrix * unused = std::find_if(std::begin(args.matrices), std::end(args.matrices),
                                         [](const batch_matrix & m) { return m.rows == 0; });

    *unused = { (const char *) weights->data + first * weights->nb[1], nullptr, weights->nb[2], rows,
                args.tiling.row_tiles };

    args.early &=
        weights->buffer && ggml_backend_buffer_get_usage(weights->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    args.tiling.row_tiles += (rows + args.tiling.tile_rows.z - 1) / args.tiling.tile_rows.z;
}

// Tells the result's join what is left for it to do.
void batch_chain::launch(batch_product_args & args, const ggml_tensor * product, const bool completes, join & result) {
    const batch_kernel & kernel = choice.kernel(product);

    batch_tiling &  tiling = args.tiling;
    batch_operand & x      = result.args.x;

    const int units = tiling.groups * tiling.row_tiles * tiling.tile_units;

    tiling.workers = std::min(choice.workers, units);
    args.spill     = scratch.take<float>(result.held, size_t(tiling.workers) * kernel.places * kernel.tile_rows);
    if (completes) {
        args.spilled = spilled;
        args.norm    = std::exchange(x.norm, {});
    } else {
        x.spill  = args.spill;
        x.tiling = tiling;
        x.share  = init_fastdiv_values(tiling.share(units));
    }
    kernel.launch(ctx, args);
    multiplied = true;
    if (completes) {
        result.held.clear();
    }
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS
