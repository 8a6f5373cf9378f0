// When an input is known, all the products that read it are launched together. Their sums then wait, in parts, until
// the graph reaches each product. There a join adds the parts and does what follows, up to the next input:
//
//   norm -> Q, K, V -> . . . attention . . . -> O -> add, norm -> gate, up -> GLU -> down -> add, norm -> Q, K, V
//   join    product    3 joins            join  product  join     product     join   product   join       product

#include "batch-graph.cuh"

#include "batch-attention.cuh"
#include "batch-choice.cuh"
#include "batch-delta-net.cuh"
#include "batch-match.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <optional>
#include <unordered_map>
#include <unordered_set>

// What the log says of a path.
class batch_news {
  public:
    explicit batch_news(const char * name) : name(name) {}

    // Returns whether there is no obstacle. A path that has run once stays on.
    bool note(const char * obstacle) {
        const char * unknown = nullptr;
        if (obstacle) {
            state.compare_exchange_strong(unknown, obstacle);
        } else {
            state = name;
        }
        return !obstacle;
    }

    void tell(const ggml_cuda_fast_path_report report) {
        const char * now = state;
        if (told.exchange(now) != now) {
            report(name, now == name ? nullptr : now);
        }
    }

  private:
    const char * const        name;
    std::atomic<const char *> state = nullptr;  // why it is off, its name once it has run, or null
    std::atomic<const char *> told  = nullptr;
};

static batch_news batch_products_news("batch-products");
static batch_news batch_attention_news("prompt-attention");
static batch_news batch_delta_net_news("prompt-delta-net");

void ggml_cuda_batch_products_report(const ggml_cuda_fast_path_report report) {
    batch_products_news.tell(report);
    batch_attention_news.tell(report);
    batch_delta_net_news.tell(report);
}

#ifdef GGML_CUDA_USE_BATCH_PRODUCTS

// A join that is still to be launched, with the scratch memory that it points into.
struct batch_pending_join {
    batch_join_args       args = {};
    batch_scratch::holder held;
    batch_scratch::holder routes;
};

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

class ggml_cuda_batch_products::runner {
  public:
    runner(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, const batch_choice & choice) :
        ctx(ctx), choice(choice), nodes(cgraph->nodes),
        match{ cgraph, [&choice](const ggml_tensor * node) { return choice.takes(node); } }, scratch(ctx),
        attention(ctx, scratch) {}

    // Returns the next node that is still to be computed.
    int run(const int i, const int end) {
        match.end = end;

        if (passed.erase(nodes[i])) {
            ggml_cuda_overlap_barred = true;
            return i + 1;
        }
        if (batch_attention::has_many_tokens(nodes[i]) && batch_attention_news.note(attention.obstacle(nodes[i]))) {
            attention.run(nodes[i]);
            return i + 1;
        }
        if (nodes[i]->op == GGML_OP_CONCAT) {
            return run_convolution(i);
        }
        if (batch_is_long_net(nodes[i])) {
            return run_recurrence(i);
        }
        if (nodes[i]->op == GGML_OP_RMS_NORM) {
            return run_norm(i);
        }
        if (choice.takes(nodes[i])) {
            return run_product(i);
        }
        if (batch_choice::has_many_tokens(nodes[i]) && nodes[i]->src[0]->op == GGML_OP_NONE) {
            batch_products_news.note("no product so far had a type, a shape and enough tokens for them");
        }
        return i;
    }

  private:
    using join = batch_pending_join;

    ggml_backend_cuda_context & ctx;
    const batch_choice &        choice;
    ggml_tensor * const * const nodes;

    batch_matcher match;
    batch_scratch scratch;

    batch_attention                         attention;
    std::optional<batch_delta_net>          net;     // between its convolution and its recurrence
    std::unordered_set<const ggml_tensor *> passed;  // later nodes that need not be computed

    // For each product that has been launched, the join that would read its sums.
    std::unordered_map<const ggml_tensor *, join> waiting;

    // Begins a delta net, unless the node belongs to none.
    int run_convolution(const int i) {
        const batch_net found = net ? batch_net{} : match.net(i);
        if (!found.node || !batch_delta_net_news.note(batch_delta_net::obstacle(found))) {
            return i;
        }
        net.emplace(ctx, scratch, found);
        passed.insert(found.passed.begin(), found.passed.end());
        return i + 1;
    }

    int run_recurrence(const int i) {
        if (!net || net->net.node != nodes[i]) {
            batch_delta_net_news.note("it has no kernel for this kind of delta net");
            return i;
        }
        net->finish(ctx, scratch);
        net.reset();
        return i + 1;
    }

    int run_gated_norm(const int i) {
        const batch_gated_norm norm = match.gated_norm(i);
        if (!norm.x || (norm.product && waiting.count(norm.product) == 0)) {
            return i;
        }
        join j;
        if (norm.product) {
            j = waiting.extract(norm.product).mapped();
        } else {
            j.args.x = batch_tokens(norm.gate);
        }
        j.args.up        = batch_tokens(norm.x);
        j.args.glu       = GGML_GLU_OP_SWIGLU;
        j.args.head_gain = (const float *) norm.gain->data;
        j.args.head_eps  = norm.eps;
        feed(j, norm.readers, norm.next, nullptr);
        return norm.next;
    }

    int run_norm(const int i) {
        const batch_norm norm = match.norm(i);
        if (!norm.x) {
            return run_gated_norm(i);
        }
        join j;
        j.args.x = batch_floats(norm.x, norm.x->ne[1]);
        feed(j, norm.readers, norm.next, &norm);
        return norm.next;
    }

    int run_product(const int i) {
        const ggml_tensor * product = nodes[i];
        const ggml_tensor * ids     = product->src[2];

        if (waiting.count(product) == 0) {
            join j;
            j.args.x = batch_floats(product->src[1], product->ne[1]);
            if (ids) {
                route(j, product);
            }
            feed(j, match.readers(product->src[1], ids, i), i, nullptr);
        }

        const batch_sum sum = match.sum(i);
        const batch_glu glu = match.glu(sum);

        if (glu.result && waiting.count(glu.gate.product) && waiting.count(glu.up.product)) {
            if (const int next = run_glu(glu)) {
                return next;
            }
        }
        return run_sum(may_write(sum.result, sum) ? sum : batch_sum{ product, nullptr, product, i + 1 });
    }

    // Returns 0 if the result would overwrite what is still to be read.
    int run_glu(const batch_glu & glu) {
        const ggml_tensor * product = glu.gate.product;
        const ggml_tensor * ids     = product->src[2];

        const std::vector<int> readers = match.only_readers(glu.result, ids, glu.next);

        const bool feeds = !readers.empty() && nodes[readers[0]]->src[0]->ne[2] == product->src[0]->ne[2];
        if (!feeds && !(may_write(glu.result, glu.gate) && may_write(glu.result, glu.up))) {
            return 0;
        }

        join j  = read(glu.gate, glu.gate_column);
        join up = read(glu.up, glu.up_column);
        waiting.erase(glu.gate.product);
        waiting.erase(glu.up.product);

        std::move(up.held.begin(), up.held.end(), std::back_inserter(j.held));
        j.args.up    = up.args.x;
        j.args.glu   = ggml_get_glu_op(glu.result);
        j.args.limit = ggml_get_op_params_f32(glu.result, 3);
        if (feeds) {
            feed(j, readers, glu.next, nullptr);
        } else {
            write(j, glu.result);
        }
        return glu.next;
    }

    int run_sum(const batch_sum & sum) {
        join j = read(sum, 0);
        waiting.erase(sum.product);

        const batch_norm norm = sum.product->src[2] ? batch_norm{} : match.norm(sum.next);
        if (norm.x != sum.result) {
            write(j, sum.result);
            return sum.next;
        }
        j.args.dst = (float *) sum.result->data;
        feed(j, norm.readers, norm.next, &norm);
        return norm.next;
    }

    // The allocator may have put a result where a node that we pass over had its own. That does no harm if each thread
    // overwrites only what it has read.
    bool may_write(const ggml_tensor * result, const batch_sum & sum) const {
        const auto harmless = [&](const ggml_tensor * t) {
            return !batch_overlap(result, t) ||
                   (t->data == result->data && t->ne[0] == result->ne[0] && ggml_nrows(t) == ggml_nrows(result));
        };
        const bool in_graph = waiting.at(sum.product).args.x.values == sum.product->data;

        return (!in_graph || harmless(sum.product)) && (!sum.addend || harmless(sum.addend));
    }

    join read(const batch_sum & sum, const int column) const {
        join j = waiting.at(sum.product);

        batch_operand & x = j.args.x;
        x.values += column;
        x.first_row = column;
        if (sum.addend) {
            x.addend           = (const float *) sum.addend->data + column;
            x.addend_stride    = ggml_nrows(sum.addend) > 1 ? sum.addend->ne[0] : 0;
            x.addend_by_expert = sum.result->op == GGML_OP_ADD_ID;
        }
        return j;
    }

    void write(join & j, const ggml_tensor * result) {
        batch_join_args & args = j.args;

        args.dst      = (float *) result->data;
        args.width    = result->ne[0];
        args.in_place = args.dst == args.x.values && !args.up.values && !args.x.addend && !args.x.squares;
        batch_launch_join(ctx, args, ggml_nrows(result));
    }

    void route(join & j, const ggml_tensor * product) {
        const ggml_tensor * ids = product->src[2];

        batch_route_args args = {};
        args.ids              = (const int32_t *) ids->data;
        args.token_stride     = ids->nb[1] / sizeof(int32_t);
        args.choices          = ids->ne[0];
        args.vectors          = ggml_nrows(product);
        args.experts          = product->src[0]->ne[2];
        args.group_places     = choice.kernel(product).places;

        const int groups = choice.groups(product);
        const int places = groups * args.group_places;

        args.routes.vector_of_place = scratch.take<int>(j.routes, places + args.vectors + groups + 1);
        args.routes.place_of_vector = args.routes.vector_of_place + places;
        args.routes.expert_of_group = args.routes.place_of_vector + args.vectors;
        args.routes.groups          = args.routes.expert_of_group + groups;

        batch_launch_route(ctx, args);
        j.args.routes = args.routes;
    }

    // Ends the join in an input, and launches the products that read it. The nodes before next are done.
    void feed(join & j, std::vector<int> readers, const int next, const batch_norm * norm) {
        const ggml_tensor * first   = nodes[readers[0]];
        const int           places  = choice.kernel(first).places;
        const size_t        columns = GGML_PAD(first->src[0]->ne[0], BATCH_COLUMNS);
        const size_t        bytes   = choice.input_size(first);

        batch_scratch::holder input_held;

        j.args.width        = first->src[0]->ne[0];
        j.args.group_places = init_fastdiv_values(places);
        j.args.input =
            (char *) GGML_PAD(uintptr_t(scratch.take<char>(input_held, bytes + BATCH_INPUT_ALIGN)), BATCH_INPUT_ALIGN);

        join result;  // what all the products' joins have in common
        result.args.routes = j.args.routes;
        result.routes      = j.routes;
        if (norm) {
            batch_operand & x = result.args.x;

            x.pieces     = columns / BATCH_NORM_COLUMNS;
            x.per_column = 1.0f / j.args.width;
            x.eps        = norm->eps;
            x.squares = j.args.squares = scratch.take<float>(result.held, ggml_nrows(first) * x.pieces);
            j.args.gain                = (const float *) norm->gain->data;
        }
        batch_launch_join(ctx, j.args, ggml_nrows(first));
        j.held.clear();

        while (!readers.empty()) {
            const ggml_type type = nodes[readers[0]]->src[0]->type;

            const auto others = std::stable_partition(readers.begin(), readers.end(),
                                                      [&](const int i) { return nodes[i]->src[0]->type == type; });
            const auto last = std::min(others, readers.begin() + std::min<size_t>(readers.size(), BATCH_MAX_MATRICES));

            multiply({ readers.begin(), last }, j.args.input, result, next);
            readers.erase(readers.begin(), last);
        }
    }

    void multiply(const std::vector<int> & products, const char * input, join result, const int next) {
        const ggml_tensor *  first  = nodes[products[0]];
        const batch_kernel & kernel = choice.kernel(first);

        batch_product_args args = {};
        args.routes             = result.args.routes;
        args.input              = input;
        args.vectors            = ggml_nrows(first);
        args.columns            = first->src[0]->ne[0];
        args.row_bytes          = first->src[0]->nb[1];
        args.early              = !args.routes.groups;

        batch_tiling & tiling = args.tiling;
        tiling.tile_rows      = init_fastdiv_values(kernel.tile_rows);
        tiling.group_places   = init_fastdiv_values(kernel.places);
        tiling.tile_units     = GGML_PAD(args.columns, BATCH_COLUMNS) / BATCH_COLUMNS;
        tiling.groups         = choice.groups(first);

        for (size_t m = 0; m < products.size(); ++m) {
            const ggml_tensor * weights = nodes[products[m]]->src[0];

            args.matrices[m] = { (const char *) weights->data, nullptr, weights->nb[2], int(weights->ne[1]),
                                 tiling.row_tiles };
            args.early &=
                weights->buffer && ggml_backend_buffer_get_usage(weights->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
            tiling.row_tiles += GGML_PAD(weights->ne[1], kernel.tile_rows) / kernel.tile_rows;
        }
        tiling.workers = std::min(choice.workers, tiling.groups * tiling.row_tiles * tiling.tile_units);
        args.spill     = scratch.take<float>(result.held, size_t(tiling.workers) * kernel.places * kernel.tile_rows);

        for (size_t m = 0; m < products.size(); ++m) {
            const ggml_tensor * product = nodes[products[m]];

            join & j = waiting[product] = result;

            args.matrices[m].sums = match.writable(products[m], next) ?
                                        (float *) product->data :
                                        scratch.take<float>(j.held, ggml_nelements(product));

            batch_operand & x = j.args.x;
            x.values          = args.matrices[m].sums;
            x.inner           = init_fastdiv_values(1);
            x.outer_stride    = product->ne[0];
            x.spill           = args.spill;
            x.tiling          = tiling;
            x.first_tile      = args.matrices[m].first_tile;
        }
        kernel.launch(ctx, args);
        batch_products_news.note(nullptr);
    }
};

ggml_cuda_batch_products::ggml_cuda_batch_products(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph,
                                                   const bool enabled) {
    const batch_choice & choice = batch_choice::of(ctx.device);

    const auto has_many_tokens = [&](const ggml_tensor * node) {
        return batch_is_long_net(node) ||
               (!choice.obstacle && (batch_choice::has_many_tokens(node) || batch_attention::has_many_tokens(node)));
    };

    if (choice.obstacle || !enabled) {
        batch_products_news.note(choice.obstacle ? choice.obstacle :
                                                   "GGML_CUDA_DISABLE_FUSION or GGML_CUDA_GRAPH_OPT is set");
    }
    if (enabled && choice.usable && std::any_of(cgraph->nodes, cgraph->nodes + cgraph->n_nodes, has_many_tokens)) {
        impl = std::make_unique<runner>(ctx, cgraph, choice);
    }
}

bool ggml_cuda_batch_products_on_hopper(const int device) {
    return ggml_cuda_info().devices[device].cc == GGML_CUDA_CC_HOPPER && !batch_choice::of(device).obstacle;
}

#else

bool ggml_cuda_batch_products_on_hopper(int) {
    return false;
}

class ggml_cuda_batch_products::runner {
  public:
    int run(const int i, int) { return i; }
};

ggml_cuda_batch_products::ggml_cuda_batch_products(ggml_backend_cuda_context &, const ggml_cgraph *, bool) {
    batch_products_news.note("they need a build with CUDA 12.4 or later");
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS

ggml_cuda_batch_products::~ggml_cuda_batch_products() = default;

int ggml_cuda_batch_products::run(const int i, const int end) {
    return impl ? impl->run(i, end) - i : 0;
}
