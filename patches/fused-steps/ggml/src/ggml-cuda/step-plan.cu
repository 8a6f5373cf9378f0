#include "step-plan.h"

#include "ggml-backend.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

static constexpr size_t STEP_SCRATCH_ALIGNMENT = 256;

static bool step_is_weight(const ggml_tensor * t) {
    const ggml_tensor * root = step_root(t);

    return root->buffer && ggml_backend_buffer_get_usage(root->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

step_plan::step_plan(const ggml_cgraph * cgraph, const int device) : graph(cgraph, device), nodes(cgraph->n_nodes) {
    match();

    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
        nodes[(*step)->position].steps.push_back(step->get());

        for (const fused_step::operand & operand : (*step)->operands) {
            value & v = value_of(operand.tensor);
            v.last_step_read = std::max(v.last_step_read, (*step)->position);
        }
    }

    const fused_step * previous = nullptr;
    for (const node_state & node : nodes) {
        for (fused_step * step : node.steps) {
            step->leads = step->streams() && !(previous && previous->leads);
            previous    = step;
        }
    }

    if (!steps.empty()) {
        find_collisions();
        allocate();
    }
}

step_plan::value & step_plan::value_of(const ggml_tensor * t) {
    return values.try_emplace(step_root(t), value{step_root(t)}).first->second;
}

void step_plan::use(fused_step & step, const fused_step::operand & operand) {
    if (!operand.tensor || step_is_weight(operand.tensor)) {
        return;
    }
    step.operands.push_back(operand);

    value & v = value_of(operand.tensor);
    if (operand.written) {
        v.writer = &step;
        replace(operand.tensor);
    }
}

void step_plan::keep(void * & pointer, const void * key, const size_t size, const bool zeroed) {
    auto it = std::find_if(keeps.begin(), keeps.end(), [&](const kept & k) { return k.key == key && k.size == size; });
    if (it == keeps.end()) {
        it = keeps.insert(it, {key, size, scratch_end, zeroed, {}});
        scratch_end += GGML_PAD(size, STEP_SCRATCH_ALIGNMENT);
    }
    it->pointers.push_back(&pointer);
}

void step_plan::match() {
    const int n_nodes = graph.cgraph->n_nodes;

    for (int i = n_nodes - 1; i >= 0; --i) {
        const ggml_tensor * node = graph.cgraph->nodes[i];

        if (graph.escapes(node) && !ggml_is_empty(node)) {
            value_of(node).last_node_read = n_nodes;
        }
        if (!step_graph::computes(node) || nodes[i].replaced) {
            continue;
        }

        // a node that nothing reads any more has become part of a step
        if (!node->view_src && values.count(node) == 0) {
            nodes[i].replaced = true;
            continue;
        }

        for (const auto matcher : {
                step_match_delta_net,
                step_match_attention,
                step_match_mamba,
                step_match_latent,
                step_match_products,
                step_match_norms,
            }) {
            if (!nodes[i].replaced && graph.find(node, node->op) == node) {
                matcher(*this, node);
            }
        }
        for (const ggml_tensor * src : node->src) {
            if (src && !nodes[i].replaced && !step_is_weight(src)) {
                value_of(src);
            }
        }
    }

    step_match_leftovers(*this);

    for (int i = 0; i < n_nodes; ++i) {
        const ggml_tensor * node = graph.cgraph->nodes[i];
        if (!step_graph::computes(node) || nodes[i].replaced) {
            continue;
        }

        const auto read_here = [&](const ggml_tensor * t) {
            if (t && !step_is_weight(t)) {
                value_of(t).last_node_read = std::max(value_of(t).last_node_read, i);
            }
        };
        read_here(node);
        std::for_each(node->src, node->src + GGML_MAX_SRC, read_here);
    }
}

// The node before which a moved value is copied: from scratch memory if a step writes it, and else to there.
int step_plan::copy_position(const value & v) const {
    return v.writer ? std::max(v.writer->position, graph.index(v.tensor)) : graph.index(v.tensor) + 1;
}

void step_plan::find_collisions() {
    struct extent {
        value      * v;
        const char * begin;
        const char * end;

        bool overlaps(const extent & other) const { return v != other.v && begin < other.end && other.begin < end; }
    };

    // some ops use memory beyond their result
    const auto extent_of = [](value & v) -> extent {
        const char * data = (const char *) v.tensor->data;
        return {&v, data, data + ggml_backend_buffer_get_alloc_size(v.tensor->buffer, v.tensor)};
    };

    std::vector<extent> live; // at the addresses that the allocator gave
    for (auto & [tensor, v] : values) {
        if (graph.index(tensor) < 0 || tensor->op == GGML_OP_NONE) {
            if (tensor->buffer && !graph.lasting(tensor)) {
                live.push_back(extent_of(v));
            }
        }
        v.diverted = tensor->op == GGML_OP_MUL_MAT && !v.writer && v.last_step_read >= 0 && v.pinned() && v.last_node_read == graph.index(tensor);
        v.moved    = (v.writer && !v.pinned()) || v.diverted;
    }

    std::vector<value *> late; // moved, and still to be copied to their addresses

    for (int i = 0; i < graph.cgraph->n_nodes; ++i) {
        live.erase(std::remove_if(live.begin(), live.end(), [&](const extent & e) {
            return std::max(e.v->last_node_read, e.v->moved ? -1 : e.v->last_step_read) < i;
        }), live.end());

        // A step's result gives way to whatever is there.
        for (const fused_step * step : nodes[i].steps) {
            for (const fused_step::operand & result : step->operands) {
                value & v = value_of(result.tensor);
                if (!result.written || v.moved) {
                    continue;
                }
                const extent mine = extent_of(v);

                const auto shares = [&](const extent & e) {
                    return e.begin == mine.begin && e.v->last_node_read < i && e.v->last_step_read == i && nodes[i].steps.size() == 1 &&
                        std::all_of(step->operands.begin(), step->operands.end(), [&](const fused_step::operand & operand) {
                            return step_root(operand.tensor) != e.v->tensor ||
                                (operand.sharer == v.tensor && operand.tensor->data == v.tensor->data);
                        });
                };
                v.moved = std::any_of(live.begin(), live.end(), [&](const extent & e) { return e.overlaps(mine) && !shares(e); });
                if (v.moved) {
                    late.push_back(&v);
                } else {
                    live.push_back(mine);
                }
            }
        }

        // A write at its own time displaces what a step has written early, or will read late.
        const auto write_on_time = [&](value & v) {
            const extent mine = extent_of(v);
            for (const extent & e : live) {
                const bool early = e.v->writer && graph.index(e.v->tensor) > i;
                if (e.overlaps(mine) && !e.v->moved && (early || e.v->last_step_read > i)) {
                    e.v->moved = true;
                    if (early) {
                        late.push_back(e.v);
                    }
                }
            }
            live.push_back(mine);
        };
        for (size_t j = 0; j < late.size(); ++j) {
            if (copy_position(*late[j]) == i) {
                write_on_time(*late[j]);
            }
        }
        const ggml_tensor * node = graph.cgraph->nodes[i];
        if (step_graph::computes(node) && !nodes[i].replaced && !node->view_src && !value_of(node).diverted) {
            write_on_time(value_of(node));
        }
    }
}

void step_plan::allocate() {
    struct lifetime {
        int     begin;
        int     end;
        value * v;
    };

    std::vector<lifetime> lifetimes;
    for (auto & [tensor, v] : values) {
        if (v.moved) {
            const int begin = v.writer ? v.writer->position : v.diverted ? graph.index(tensor) : copy_position(v);
            lifetimes.push_back({begin, std::max(v.last_step_read, v.pinned() ? copy_position(v) : begin), &v});
        }
    }
    std::sort(lifetimes.begin(), lifetimes.end(), [&](const lifetime & a, const lifetime & b) {
        return std::make_pair(a.begin, graph.index(a.v->tensor)) < std::make_pair(b.begin, graph.index(b.v->tensor));
    });

    // every layer has the same sizes, so a buffer is only reused for its own size
    std::multimap<size_t, const lifetime *> owners;
    for (const lifetime & life : lifetimes) {
        const size_t size = GGML_PAD(ggml_nbytes(life.v->tensor), STEP_SCRATCH_ALIGNMENT);

        const auto [first, last] = owners.equal_range(size);
        const auto free = std::find_if(first, last, [&](const auto & owner) { return owner.second->end < life.begin; });
        if (free != last) {
            life.v->offset = free->second->v->offset;
            free->second   = &life;
        } else {
            life.v->offset = scratch_end;
            scratch_end   += size;
            owners.emplace(size, &life);
        }
    }
}

void step_plan::bind(char * scratch) {
    for (const kept & k : keeps) {
        char * memory = scratch + k.offset;
        for (void * pointer : k.pointers) {
            memcpy(pointer, &memory, sizeof(memory));
        }
        if (k.zeroed) {
            nodes[0].before.push_back({nullptr, memory, nullptr, k.size});
        }
    }

    // before a node come the copies to scratch memory, the steps, and the copies from there
    for (const auto & [tensor, v] : values) {
        if (v.diverted) {
            diversions.emplace_back(graph.cgraph->nodes[graph.index(tensor)], scratch + v.offset);
        } else if (v.moved && !v.writer) {
            nodes[copy_position(v)].before.push_back({nullptr, scratch + v.offset, tensor->data, ggml_nbytes(tensor)});
        }
    }
    for (node_state & node : nodes) {
        for (const fused_step * step : node.steps) {
            node.before.push_back({step, nullptr, nullptr, 0});

            for (const fused_step::operand & operand : step->operands) {
                const value & v = value_of(operand.tensor);
                if (v.moved) {
                    char * pointer;
                    memcpy(&pointer, operand.pointer, sizeof(pointer));
                    pointer = scratch + v.offset + (pointer - (const char *) v.tensor->data);
                    memcpy(operand.pointer, &pointer, sizeof(pointer));
                }
            }
        }
    }
    for (const auto & [tensor, v] : values) {
        if (v.moved && v.writer && v.pinned()) {
            nodes[copy_position(v)].before.push_back({nullptr, tensor->data, scratch + v.offset, ggml_nbytes(tensor)});
        }
    }
}

void step_plan::swap_diverted() const {
    for (auto & [node, data] : diversions) {
        std::swap(node->data, data);
    }
}

int step_plan::fusable_end(int i) const {
    // a fused router writes its ids in any case, for the products of the experts
    const auto read_by_step = [&](const ggml_tensor * node) {
        const auto it = values.find(node);
        return it != values.end() && node->op != GGML_OP_ARGSORT && it->second.last_step_read >= 0;
    };

    while (i + 1 < graph.cgraph->n_nodes && !read_by_step(graph.cgraph->nodes[i]) && !nodes[i + 1].replaced && nodes[i + 1].before.empty()) {
        ++i;
    }

    // upstream's patterns may end in a reshape
    while (i + 1 < graph.cgraph->n_nodes && graph.cgraph->nodes[i + 1]->op == GGML_OP_RESHAPE &&
            graph.cgraph->nodes[i + 1]->src[0] == graph.cgraph->nodes[i] && nodes[i + 1].before.empty()) {
        ++i;
    }
    return i + 1;
}
