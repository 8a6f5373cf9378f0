#include "batch-graph.cuh"

#include "batch-attention.cuh"
#include "batch-chain.cuh"
#include "batch-delta-net.cuh"
#include "step-run.cuh"

#include <algorithm>
#include <atomic>
#include <optional>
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

class ggml_cuda_batch_products::runner {
  public:
    runner(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, const batch_choice & choice,
           const ggml_cuda_steps & steps) :
        ctx(ctx), steps(steps), nodes(cgraph->nodes),
        match{ cgraph,
               [&choice, &steps](const ggml_tensor * node) { return choice.takes(node) && !steps.replaces(node); } },
        scratch(ctx), chain(ctx, match, scratch), attention(ctx, scratch) {}

    // Returns the next node that is still to be computed.
    int run(const int i, const int end) {
        match.end = end;

        if (passed.erase(nodes[i])) {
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

        const int next = chain.run(i);
        if (!product_follows(next)) {
            chain.settle();
        }
        if (chain.multiplied) {
            batch_products_news.note(nullptr);
        } else if (batch_choice::has_many_tokens(nodes[i]) && nodes[i]->src[0]->op == GGML_OP_NONE) {
            batch_products_news.note("no product so far had a type, a shape and enough tokens for them");
        }
        return next;
    }

  private:
    ggml_backend_cuda_context & ctx;
    const ggml_cuda_steps &     steps;
    ggml_tensor * const * const nodes;

    batch_matcher match;
    batch_scratch scratch;

    batch_chain                             chain;
    batch_attention                         attention;
    std::optional<batch_delta_net>          net;     // between its convolution and its recurrence
    std::unordered_set<const ggml_tensor *> passed;  // later nodes that need not be computed

    // Whether the next thing that anybody does, from this node on, is to go on with a product of the chain's.
    bool product_follows(int i) const {
        for (; i < match.cgraph->n_nodes && !steps.acts_before(i); ++i) {
            if (batch_computes(nodes[i]) && !steps.passes_over(i)) {
                return chain.awaits(nodes[i]) && passed.count(nodes[i]) == 0;
            }
        }
        return false;
    }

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
};

ggml_cuda_batch_products::ggml_cuda_batch_products(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph,
                                                   const bool enabled, const ggml_cuda_steps & steps) {
    const batch_choice & choice = batch_choice::of(ctx.device);

    const auto has_many_tokens = [&](const ggml_tensor * node) {
        return batch_choice::has_many_tokens(node) || batch_attention::has_many_tokens(node);
    };

    if (choice.obstacle || !enabled) {
        batch_products_news.note(choice.obstacle ? choice.obstacle :
                                                   "GGML_CUDA_DISABLE_FUSION or GGML_CUDA_GRAPH_OPT is set");
    } else if (std::any_of(cgraph->nodes, cgraph->nodes + cgraph->n_nodes, has_many_tokens)) {
        impl = std::make_unique<runner>(ctx, cgraph, choice, steps);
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

ggml_cuda_batch_products::ggml_cuda_batch_products(ggml_backend_cuda_context &, const ggml_cgraph *, bool,
                                                   const ggml_cuda_steps &) {
    batch_products_news.note("they need a build with CUDA 12.4 or later");
}

#endif  // GGML_CUDA_USE_BATCH_PRODUCTS

ggml_cuda_batch_products::~ggml_cuda_batch_products() = default;

int ggml_cuda_batch_products::run(const int i, const int end) {
    const int done = impl ? impl->run(i, end) - i : 0;

    // also if they launched nothing, upstream's next kernel no longer follows the one that it follows upstream
    ggml_cuda_overlap_barred |= done > 0;
    return done;
}
