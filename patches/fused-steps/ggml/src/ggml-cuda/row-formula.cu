#include "row-formula.h"

#include "step-rope.h"

#include <algorithm>
#include <cmath>
#include <functional>

// The functions that make a term give -1 if they cannot, or if they are given -1.

row_formula::row_formula(const step_graph & graph, const ggml_tensor * result) : graph(graph), result(result) {
    for (int d = 0; d < 4; ++d) {
        own.strides[d] = result->ne[d] > 1 ? result->nb[d] / result->nb[0] : 0;
    }
    element(result, own);
}

int row_formula::add(const term & t) {
    terms.push_back(t);
    return terms.size() - 1;
}

int row_formula::apply(const row_function function, const int x, const float low, const float high) {
    term t;
    t.function  = function;
    t.x         = x;
    t.limits[0] = low;
    t.limits[1] = high;
    return x < 0 ? -1 : add(t);
}

int row_formula::scaled(const int x, const float scale, const float bias) {
    term t;
    t.x     = x;
    t.scale = scale;
    t.bias  = bias;
    return x < 0 ? -1 : add(t);
}

int row_formula::product(const int x, const int factor) {
    term t;
    t.x      = x;
    t.factor = factor;
    return x < 0 || factor < 0 ? -1 : add(t);
}

int row_formula::sum(const int x, const int addend) {
    term t;
    t.x      = x;
    t.addend = addend;
    return x < 0 || addend < 0 ? -1 : add(t);
}

int row_formula::angles(const row_source source) {
    term t;
    t.input  = true;
    t.source = source;
    return add(t);
}

// The place lies in a contiguous tensor of the shape ne, and the moved one in a tensor that has these steps for the
// same indices. It is linear too only if no index runs over into the next.
bool row_formula::follow(const row_place & place, const int64_t * ne, const strides & steps, row_place & moved) const {
    const strides units = { 1, ne[0], ne[0] * ne[1], ne[0] * ne[1] * ne[2] };

    bool    same = true;
    strides last = {};  // index that is reached

    moved = {};
    for (int k = 0; k < 4; ++k) {
        same &= ne[k] == 1 || steps[k] == units[k];
        last[k] = place.offset / units[k] % ne[k];
        moved.offset += last[k] * steps[k];
    }
    if (same) {
        moved = place;
        return true;
    }

    for (int d = 0; d < 4; ++d) {
        const int64_t stride = place.strides[d];

        int k = 3;
        while (k > 0 && (ne[k] == 1 || units[k] > stride)) {
            --k;
        }
        last[k] += stride / units[k] * (result->ne[d] - 1);
        if (stride % units[k] != 0 || last[k] >= ne[k]) {
            return false;
        }
        moved.strides[d] = stride / units[k] * steps[k];
    }
    return true;
}

// The place is counted from the start of src, which may be a view.
int row_formula::element(const ggml_tensor * src, row_place place) {
    const ggml_tensor * root = step_root(src);

    if ((src->type != GGML_TYPE_F32 && src->type != GGML_TYPE_F16) || root->type != src->type ||
        graph.writes(root) > 0 || ggml_nbytes(root) > INT32_MAX) {
        return -1;
    }
    place.offset += ((const char *) src->data - (const char *) root->data) / ggml_element_size(src);

    const auto known =
        std::find_if(terms.begin(), terms.end(), [&](const term & t) { return t.tensor == root && t.place == place; });
    if (known != terms.end()) {
        return known - terms.begin();
    }

    term t;
    t.tensor = root;
    t.place  = place;
    t.input  = true;
    t.source = src->type == GGML_TYPE_F32 ? ROW_FLOATS : ROW_HALVES;
    return add(t);
}

// The element of src that belongs to a place in a tensor of the shape ne. The steps and the offset are in bytes.
int row_formula::operand(const row_place & place, const int64_t * ne, const ggml_tensor * src, const strides & steps,
                         const size_t offset) {
    const int64_t size = ggml_element_size(src);

    row_place moved;
    if (!follow(place, ne, { steps[0] / size, steps[1] / size, steps[2] / size, steps[3] / size }, moved)) {
        return -1;
    }
    moved.offset += offset / size;
    return element(src, moved);
}

int row_formula::repeated(const ggml_tensor * node, const row_place & place, const ggml_tensor * src) {
    strides steps = {};
    for (int k = 0; k < 4; ++k) {
        if (src->ne[k] != 1 && src->ne[k] != node->ne[k]) {
            return -1;
        }
        steps[k] = src->ne[k] == 1 ? 0 : src->nb[k];
    }
    return operand(place, node->ne, src, steps);
}

// Whether each row of the result goes along one whole row of the node.
bool row_formula::along_rows(const ggml_tensor * node, const row_place & place) const {
    const int64_t n = node->ne[0];

    return n == result->ne[0] && place.strides[0] == 1 && place.offset % n == 0 &&
           std::all_of(place.strides.begin() + 1, place.strides.end(),
                       [&](const int64_t stride) { return stride % n == 0; });
}

int row_formula::translate_unary(const ggml_tensor * node, const int x) {
    switch (ggml_get_unary_op(node)) {
        case GGML_UNARY_OP_ABS:
            return apply(ROW_ABS, x);
        case GGML_UNARY_OP_SGN:
            return apply(ROW_SIGN, x);
        case GGML_UNARY_OP_NEG:
            return scaled(x, -1.0f);
        case GGML_UNARY_OP_RELU:
            return apply(ROW_CLAMP, x, 0.0f, INFINITY);
        case GGML_UNARY_OP_EXP:
            return apply(ROW_EXP, x);
        case GGML_UNARY_OP_SIGMOID:
            return apply(ROW_SIGMOID, x);
        case GGML_UNARY_OP_SILU:
            return apply(ROW_SILU, x);
        case GGML_UNARY_OP_GELU:
            return apply(ROW_GELU, x);
        case GGML_UNARY_OP_TANH:
            return apply(ROW_TANH, x);
        case GGML_UNARY_OP_SOFTPLUS:
            return apply(ROW_SOFTPLUS, x);
        default:
            return -1;
    }
}

int row_formula::translate_glu(const ggml_tensor * node, const row_place & place) {
    // without a second source, gate and up are the halves of the first
    const auto side = [&](const int i) {
        const ggml_tensor * src  = node->src[node->src[1] ? i : 0];
        const int           half = node->src[1] ? 0 : i ^ (ggml_get_op_params_i32(node, 1) != 0);

        return operand(place, node->ne, src,
                       { int64_t(src->nb[0]), int64_t(src->nb[1]), int64_t(src->nb[2]), int64_t(src->nb[3]) },
                       half * node->ne[0] * src->nb[0]);
    };
    const int gate = side(0);
    const int up   = side(1);

    switch (ggml_get_glu_op(node)) {
        case GGML_GLU_OP_SWIGLU:
            return product(apply(ROW_SILU, gate), up);
        case GGML_GLU_OP_GEGLU:
            return product(apply(ROW_GELU, gate), up);
        default:
            return -1;
    }
}

// The two ops that mix residual streams are sums over those streams.
int row_formula::translate_streams(const ggml_tensor * node, const row_place & place) {
    // dims says which dimension of the source each one of the node is, and that of the streams is at this index
    const auto from = [&](const int i, const std::array<int, 3> dims, const int streams = 0, const int64_t index = 0) {
        const ggml_tensor * src = node->src[i];

        const auto step = [&](const int k) { return dims[k] < 0 ? 0 : int64_t(src->nb[dims[k]]); };

        return operand(place, node->ne, src, { step(0), step(1), step(2), 0 }, index * src->nb[streams]);
    };

    if (node->op == GGML_OP_DSV4_HC_PRE) {
        const bool gated = ggml_get_op_params_i32(node, 1) != 0;

        int total = -1;
        for (int64_t s = 0; s < node->src[0]->ne[1]; ++s) {
            const int weight = gated ? apply(ROW_SIGMOID, from(1, { 0, 2, -1 }, 1, s)) : from(1, { -1, 1, -1 }, 0, s);
            const int part   = product(weight, from(0, { 0, 2, -1 }, 1, s));

            total = s == 0 ? part : sum(part, total);
        }
        return scaled(total, ggml_get_op_params_f32(node, 0));
    }

    const int weight = from(2, { -1, 0, 1 });

    int total = product(weight, from(0, { 0, -1, 1 }));
    if (!node->src[3]) {
        return sum(total, from(1, { 0, 1, 2 }));
    }
    for (int64_t s = 0; s < node->ne[1]; ++s) {
        const int share = from(3, { -1, 0, 2 }, 1, s);

        total = sum(product(share, from(1, { 0, -1, 2 }, 1, s)), total);
    }
    return total;
}

int row_formula::translate(const ggml_tensor * node, const row_place & place) {
    const ggml_tensor * src = node->src[0];

    const auto param = [&](const int i) { return ggml_get_op_params_f32(node, i); };
    const auto from  = [&](const int i) { return repeated(node, place, node->src[i]); };

    // the order of the terms decides the order of the inputs, so it is not left to the compiler
    const auto binary = [&](const auto & combine) {
        const int first = from(0);
        return combine(first, from(1));
    };

    // a node of halves would be rounded, unless it only copies halves
    if (node->type != GGML_TYPE_F32 && (node->op != GGML_OP_CONT || node->type != GGML_TYPE_F16)) {
        return -1;
    }

    switch (node->op) {
        case GGML_OP_CONT:
        case GGML_OP_CPY:
            return operand(place, src->ne, src,
                           { int64_t(src->nb[0]), int64_t(src->nb[1]), int64_t(src->nb[2]), int64_t(src->nb[3]) });
        case GGML_OP_GET_ROWS:
            return ggml_nrows(src) == 1 ? from(0) : -1;
        case GGML_OP_REPEAT:
            return from(0);
        case GGML_OP_ADD:
            return binary([&](const int a, const int b) { return sum(a, b); });
        case GGML_OP_SUB:
            return binary([&](const int a, const int b) { return sum(scaled(b, -1.0f), a); });
        case GGML_OP_MUL:
            return binary([&](const int a, const int b) { return product(a, b); });
        case GGML_OP_DIV:
            return binary([&](const int a, const int b) { return product(apply(ROW_INVERSE, b), a); });
        case GGML_OP_SCALE:
            return scaled(from(0), param(0), param(1));
        case GGML_OP_CLAMP:
            return apply(ROW_CLAMP, from(0), param(0), param(1));
        case GGML_OP_SQR:
            return product(from(0), from(0));
        case GGML_OP_SQRT:
            return apply(ROW_SQRT, from(0));
        case GGML_OP_UNARY:
            return translate_unary(node, from(0));
        case GGML_OP_GLU:
            return translate_glu(node, place);
        case GGML_OP_DSV4_HC_PRE:
        case GGML_OP_DSV4_HC_POST:
            return translate_streams(node, place);
        case GGML_OP_RMS_NORM:
            return along_rows(node, place) ? apply(ROW_RMS_NORM, from(0), param(0)) : -1;
        case GGML_OP_NORM:
            if (const int x = along_rows(node, place) ? from(0) : -1; x >= 0) {
                return apply(ROW_RMS_NORM, sum(apply(ROW_SUM, scaled(x, -1.0f / node->ne[0])), x), param(0));
            }
            return -1;
        case GGML_OP_SUM_ROWS:
            if (row_place row; place.strides[0] == 0 && src->ne[0] == result->ne[0] && src->type == GGML_TYPE_F32 &&
                               ggml_is_contiguous(src)) {
                row.offset = place.offset * src->ne[0];
                for (int d = 0; d < 4; ++d) {
                    row.strides[d] = d == 0 ? own.strides[0] : place.strides[d] * src->ne[0];
                }
                return apply(ROW_SUM, element(src, row));
            }
            return -1;
        case GGML_OP_ROPE:
            if (!rope && place == own && ggml_are_same_shape(node, result) && step_rope_fits(graph, node)) {
                const int x      = from(0);
                const int stayed = product(x, angles(ROW_COSINES));
                const int sines  = angles(ROW_SINES);

                return sum(product(apply(ROW_PARTNER, x), sines), stayed);
            }
            return -1;
        default:
            return -1;
    }
}

const ggml_tensor * row_formula::input_before(const int index) const {
    int last = -1;
    for (const term & t : terms) {
        const int i = t.input && t.tensor ? graph.index(t.tensor) : -1;

        last = i < index ? std::max(last, i) : last;
    }
    return last < 0 ? nullptr : graph.cgraph->nodes[last];
}

bool row_formula::expand(const ggml_tensor * node, const bool kept) {
    if (node->view_src || !ggml_is_contiguous(node)) {
        return false;
    }

    const size_t n_terms = terms.size();

    std::vector<std::pair<int, int>> meanings;

    bool possible = true;
    bool whole    = false;  // every element is computed, each for the element of the result that has its number
    for (size_t i = 0; i < n_terms && possible; ++i) {
        if (terms[i].tensor == node) {
            const row_place place = terms[i].place;

            meanings.emplace_back(i, translate(node, place));
            possible = meanings.back().second >= 0;
            whole |= place == own && ggml_nelements(node) == ggml_nelements(result) && node->type == GGML_TYPE_F32;
        }
    }
    if (!possible || meanings.empty() || (kept && !whole)) {
        terms.resize(n_terms);
        return false;
    }

    for (const auto & [i, meaning] : meanings) {
        terms[i].input = false;
        terms[i].x     = meaning;
        terms[i].kept  = kept && terms[i].place == own;
    }
    rope = node->op == GGML_OP_ROPE ? node : rope;
    return true;
}

// The terms that are needed, each after those that it uses. Terms are merged where one op can do the work of both.
std::vector<row_formula::term> row_formula::simplified() const {
    std::vector<int> uses(terms.size());
    for (const term & t : terms) {
        for (const int i : { t.x, t.factor, t.addend }) {
            if (i >= 0) {
                uses[i]++;
            }
        }
    }

    std::vector<term> sorted;
    std::vector<int>  readers;  // of each sorted term, with memory as one if it is kept
    std::vector<int>  numbers(terms.size(), -1);

    const std::function<int(int)> visit = [&](const int i) {
        if (i < 0 || numbers[i] >= 0) {
            return i < 0 ? i : numbers[i];
        }
        term t   = terms[i];
        t.x      = visit(t.x);
        t.factor = visit(t.factor);
        t.addend = visit(t.addend);

        const auto alone = [&](const int k) { return k >= 0 && readers[k] == 1 && !sorted[k].input; };

        // t takes the place of the term k, which nothing reads any more
        const auto absorb = [&](const int k) {
            term merged   = sorted[k];
            merged.tensor = t.tensor;
            merged.kept   = t.kept;
            readers[k]    = 0;
            t             = merged;
        };

        if (!t.input && t.function == ROW_SAME && t.unscaled()) {
            if (t.factor >= 0) {
                const auto bare = [&](const int k) { return alone(k) && sorted[k].factor < 0 && sorted[k].addend < 0; };
                if (bare(t.x) || bare(t.factor)) {
                    const int other = bare(t.x) ? t.factor : t.x;
                    absorb(bare(t.x) ? t.x : t.factor);
                    t.factor = other;
                }
            } else if (t.addend >= 0) {
                const auto open = [&](const int k) { return alone(k) && sorted[k].addend < 0; };
                if (open(t.x) || open(t.addend)) {
                    const int other = open(t.x) ? t.addend : t.x;
                    absorb(open(t.x) ? t.x : t.addend);
                    t.addend = other;
                }
            } else if (!t.kept) {
                readers[t.x] += uses[i] - 1;
                return numbers[i] = t.x;
            } else if (alone(t.x)) {
                absorb(t.x);
            }
        } else if (alone(t.x) && t.unscaled()) {
            if (const term & x = sorted[t.x]; x.function == ROW_SAME && x.factor < 0 && x.addend < 0) {
                readers[t.x] = 0;

                t.scale = x.scale;
                t.bias  = x.bias;
                t.x     = x.x;
            }
        }

        sorted.push_back(t);
        readers.push_back(uses[i] + t.kept);
        return numbers[i] = sorted.size() - 1;
    };
    visit(0);

    // the inputs come first
    std::vector<term> needed;
    std::vector<int>  places(sorted.size());
    for (const bool inputs : { true, false }) {
        for (size_t i = 0; i < sorted.size(); ++i) {
            if (term t = sorted[i]; t.input == inputs && readers[i] > 0) {
                for (int * k : { &t.x, &t.factor, &t.addend }) {
                    *k = *k < 0 ? -1 : places[*k];
                }
                places[i] = needed.size();
                needed.push_back(t);
            }
        }
    }
    return needed;
}

bool row_formula::list(row_listing & listing) const {
    const std::vector<term> needed = simplified();

    listing      = {};
    listing.rope = rope;

    row_program & program = listing.program;
    std::copy_n(result->ne, 4, program.ne);

    std::vector<int> last_use(needed.size(), -1);
    for (size_t i = 0; i < needed.size(); ++i) {
        for (const int k : { needed[i].x, needed[i].factor, needed[i].addend }) {
            if (k >= 0) {
                last_use[k] = i;
            }
        }
    }

    std::vector<int> slots(needed.size(), -1);
    std::vector<int> busy_until;  // for each slot

    for (int i = 0; i < int(needed.size()); ++i) {
        const term & t = needed[i];

        if (t.input ? program.n_inputs == ROW_PROGRAM_MAX_INPUTS : program.n_ops == ROW_PROGRAM_MAX_OPS) {
            return false;
        }
        if (last_use[i] >= 0) {
            // a result may take the slot of its operand, unless other threads read that too
            const auto is_free = [&](const int until) { return !t.input && until + (t.function == ROW_PARTNER) <= i; };

            slots[i] = std::find_if(busy_until.begin(), busy_until.end(), is_free) - busy_until.begin();
            busy_until.resize(std::max<size_t>(busy_until.size(), slots[i] + 1));
            busy_until[slots[i]] = last_use[i];
        }

        if (t.input) {
            row_input & input = program.inputs[program.n_inputs++];

            input.source   = t.source;
            input.constant = !t.tensor || graph.constant(t.tensor);
            std::copy(t.place.strides.begin(), t.place.strides.end(), input.strides);
            listing.inputs.push_back({ t.tensor, t.tensor ? t.place.offset * ggml_element_size(t.tensor) : 0,
                                       t.place == own && t.source == ROW_FLOATS });
        } else {
            const auto slot = [&](const int k) { return k < 0 ? -1 : slots[k]; };

            program.ops[program.n_ops++] = { t.function, slot(t.x), slot(t.factor), slot(t.addend),
                                             slot(i),    t.scale,   t.bias,         { t.limits[0], t.limits[1] },
                                             nullptr };
            program.whole_rows |= t.function >= ROW_PARTNER;
            listing.results.push_back(t.kept ? t.tensor : nullptr);
        }
    }
    const int ncols = program.whole_rows ? program.ne[0] : std::min(program.ne[0], ROW_PROGRAM_PIECE);

    program.n_slots    = busy_until.size();
    program.slot_bytes = GGML_PAD(ncols, 4) * sizeof(float);

    return ncols <= ROW_PROGRAM_MAX_COLS && program.n_slots * program.slot_bytes <= ROW_PROGRAM_MAX_BYTES &&
           std::all_of(program.inputs, program.inputs + program.n_inputs,
                       [](const row_input & input) { return input.constant || input.source == ROW_FLOATS; });
}
