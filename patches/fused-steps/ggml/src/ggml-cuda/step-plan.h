#pragma once

// A step is a launch that does the work of several nodes, which need not be adjacent. A plan says where in the graph
// each step runs, and which nodes are left to the back end. It needs no CUDA.
//
// The graph's allocator knows nothing of steps, and may have given one address to tensors that a step needs at the same
// time. So a result that only steps read lives in scratch memory, and any other that would collide is copied.
// If that result is a product that the back end computes, it is diverted: its node points there while the graph runs.

#include "step-graph.h"

#include <memory>
#include <vector>

struct ggml_backend_cuda_context;

// The most tokens of one sequence that any step takes.
constexpr int STEP_MAX_DRAFT = 8;

struct fused_step {
    struct operand {
        void              * pointer; // the member of the step that points into the tensor
        const ggml_tensor * tensor;
        bool                written;
        const ggml_tensor * sharer;  // a result that may have the same address, since each value is read before it is written
    };

    virtual ~fused_step() = default;

    // With overlap, constant tensors may be read while earlier kernels still run.
    virtual void launch(ggml_backend_cuda_context & ctx, bool overlap) const = 0;

    virtual bool streams() const { return false; }

    // Whether it writes what later steps take to be constant, so that the next one may not overlap with it.
    virtual bool must_finish() const { return false; }

    int position; // the step runs before this node

    bool leads = false; // of streaming steps in a row, every other one does

    std::vector<operand> operands;
};

class step_plan {
public:
    step_plan(const ggml_cgraph * cgraph, int device);

    const step_graph graph;

    // For the matchers. They see the nodes from last to first, and only those whose result something reads.

    template <typename T>
    T & add(const int position) {
        steps.push_back(std::make_unique<T>());
        steps.back()->position = position;
        return static_cast<T &>(*steps.back());
    }

    // The steps so far. Of two at one position, the one added later runs first.
    const std::vector<std::unique_ptr<fused_step>> & added() const { return steps; }

    // These point a member of the step at a tensor, if it is not null. The step must run before any reader of what it writes.
    template <typename T>
    void read(fused_step & step, const T * & pointer, const ggml_tensor * t, const ggml_tensor * sharer = nullptr) {
        pointer = t ? (const T *) t->data : nullptr;
        use(step, {&pointer, t, false, sharer});
    }
    template <typename T>
    void write(fused_step & step, T * & pointer, const ggml_tensor * node) {
        pointer = (T *) node->data;
        use(step, {&pointer, node, true, nullptr});
    }

    // A step does the work of this node, which changes a tensor in place.
    void replace(const ggml_tensor * node) { nodes[graph.index(node)].replaced = true; }

    // Points a member at scratch memory for the whole graph. The same key gives the same memory.
    void keep(void * & pointer, const void * key, size_t size, bool zeroed);

    // For the back end.

    struct action {
        const fused_step * step; // null for a copy
        void             * dst;
        const void       * src;  // null to fill with zeros
        size_t             size;
    };

    size_t scratch_size() const { return scratch_end; }
    void   bind(char * scratch);

    // Exchanges the addresses of the diverted products for those in scratch memory, or back.
    void swap_diverted() const;

    const std::vector<action> & before(const int i) const { return nodes[i].before; }

    bool replaced(const int i) const { return nodes[i].replaced; }

    // The end of the run of nodes from i on that the back end may fuse: no step runs among them, or reads one but the last.
    int fusable_end(int i) const;

private:
    // the memory of a tensor and its views
    struct value {
        const ggml_tensor * tensor;

        const fused_step * writer = nullptr;

        int last_node_read = -1; // by the back end, or after the graph
        int last_step_read = -1;

        bool   moved    = false; // steps use it in scratch memory
        bool   diverted = false; // and the back end writes it there
        size_t offset   = 0;

        bool pinned() const { return last_node_read >= 0; }
    };

    struct node_state {
        bool replaced = false;

        std::vector<fused_step *> steps;
        std::vector<action>       before;
    };

    struct kept {
        const void          * key;
        size_t                size;
        size_t                offset;
        bool                  zeroed;
        std::vector<void *>   pointers;
    };

    value & value_of(const ggml_tensor * t);

    void use(fused_step & step, const fused_step::operand & operand);

    void match();
    void find_collisions();
    void allocate();

    int copy_position(const value & v) const;

    std::vector<std::unique_ptr<fused_step>>       steps;
    std::vector<node_state>                        nodes;
    std::unordered_map<const ggml_tensor *, value> values;
    std::vector<kept>                              keeps;

    mutable std::vector<std::pair<ggml_tensor *, void *>> diversions;

    size_t scratch_end = 0;
};

bool step_delta_net_enabled();

// Each adds the steps that end in this node, if it can.
void step_match_products (step_plan & plan, const ggml_tensor * node);
void step_match_attention(step_plan & plan, const ggml_tensor * node);
void step_match_norms    (step_plan & plan, const ggml_tensor * node);
void step_match_delta_net(step_plan & plan, const ggml_tensor * node);
void step_match_mamba    (step_plan & plan, const ggml_tensor * node);
void step_match_latent   (step_plan & plan, const ggml_tensor * node);

// Adds steps for the small nodes that are left after that.
void step_match_leftovers(step_plan & plan);
