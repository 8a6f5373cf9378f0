// A device for GGML_BACKEND_PATH that passes for CUDA, and is as awkward as a GPU may be. It works, on the CPU, only
// when the host waits, and then at times lets every other stream go first. So a wait that is missing gives a wrong
// result.

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-guess.h"
#include "ggml-impl.h"
#include "ggml-shortlist.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

struct stream {
    std::deque<std::function<void()>> work;

    size_t n_done = 0;

    size_t end() const { return n_done + work.size(); }

    void run_until(size_t n) {
        while (n_done < n) {
            const std::function<void()> next = std::move(work.front());
            work.pop_front();
            n_done++;
            next();
        }
    }
};

struct event {
    stream * of = nullptr;
    size_t   at = 0;

    void wait() const {
        if (of) {
            of->run_until(at);
        }
    }
};

static ggml_backend_reg         reg;
static ggml_backend_device      device;
static ggml_backend_buffer_type device_memory;
static ggml_backend_buffer_type pinned_memory;

static std::deque<stream> streams;  // never freed, since events point to them

static void wait_on_host(const event & awaited) {
    static std::minstd_rand dice;

    if (dice() % 4 == 0) {
        for (stream & other : streams) {
            other.run_until(&other == awaited.of ? 0 : other.end());
        }
    }
    awaited.wait();
}

static stream & stream_of(ggml_backend_t backend) {
    return *(stream *) backend->context;
}

static void queue_copy(ggml_backend_t backend, void * dst, const void * src, size_t size) {
    stream_of(backend).work.push_back([=] { memcpy(dst, src, size); });
}

// The host may build another graph in the same place before this one has run, so its tensors are copied.
static ggml_status queue_graph(ggml_backend_t backend, ggml_cgraph * graph) {
    const auto tensors = std::make_shared<std::deque<ggml_tensor>>();

    std::vector<ggml_tensor *> nodes;
    for (int i = 0; i < graph->n_nodes; ++i) {
        nodes.push_back(&tensors->emplace_back(*graph->nodes[i]));
        for (ggml_tensor *& src : nodes.back()->src) {
            src = src ? &tensors->emplace_back(*src) : nullptr;
        }
    }

    stream_of(backend).work.push_back([tensors, nodes]() mutable {
        std::vector<uint8_t> scratch;

        // one at a time, since fusing looks at how often a node is used
        for (ggml_tensor *& node : nodes) {
            ggml_cgraph one = {};
            one.n_nodes     = 1;
            one.nodes       = &node;

            ggml_cplan plan = ggml_graph_plan(&one, 1, nullptr);
            scratch.resize(plan.work_size);
            plan.work_data = scratch.data();
            GGML_ASSERT(ggml_graph_compute(&one, &plan) == GGML_STATUS_SUCCESS);
        }
    });

    return GGML_STATUS_SUCCESS;
}

static void copy_kernel(ggml_backend_t backend, const ggml_copy * copies, size_t n) {
    for (const ggml_copy * copy = copies; copy < copies + n; ++copy) {
        const char * dst = (const char *) copy->dst;

        GGML_ASSERT(std::none_of(copies, copies + n, [&](const ggml_copy & other) {
            return other.src < dst + copy->size && dst < (const char *) other.src + other.size;
        }));
        queue_copy(backend, copy->dst, copy->src, copy->size);
    }
}

// always the likeliest token
static void guess_kernel(ggml_backend_t backend, const ggml_tensor * logits, const ggml_guess_params *,
                         const ggml_tensor * table, int32_t * ids, ggml_tensor * embd) {
    GGML_ASSERT(ggml_is_contiguous(logits) && ggml_nrows(logits) <= GGML_GUESS_MAX_ROWS);
    GGML_ASSERT(table->ne[1] >= logits->ne[0] && table->ne[0] == embd->ne[0] && embd->ne[1] == ggml_nrows(logits));

    stream_of(backend).work.push_back([logits = *logits, table = *table, ids, embd = *embd] {
        for (int64_t i = 0; i < logits.ne[1]; ++i) {
            const float * row = (const float *) logits.data + i * logits.ne[0];

            ids[i] = std::max_element(row, row + logits.ne[0]) - row;
        }
        for (int64_t i = 0; i < logits.ne[1]; ++i) {
            ggml_get_type_traits(table.type)
                ->to_float((const char *) table.data + ids[i] * table.nb[1], (float *) embd.data + i * embd.ne[0],
                           embd.ne[0]);
        }
    });
}

static void shortlist_kernel(ggml_backend_t backend, const float * logits, int32_t n_vocab, int32_t n_rows,
                             float * copy, ggml_shortlist * lists) {
    queue_copy(backend, copy, logits, sizeof(float) * n_vocab * n_rows);

    stream_of(backend).work.push_back([=] {
        std::vector<ggml_shortlist_token> all(n_vocab);

        for (int32_t row = 0; row < n_rows; ++row) {
            for (int32_t id = 0; id < n_vocab; ++id) {
                all[id] = { id, logits[row * n_vocab + id] };
            }
            lists[row].n = GGML_SHORTLIST_MIN;
            std::partial_sort_copy(all.begin(), all.end(), lists[row].tokens, lists[row].tokens + GGML_SHORTLIST_MIN,
                                   [](const auto & a, const auto & b) { return a.logit > b.logit; });
        }
    });
}

static bool skips_tail(ggml_backend_dev_t, ggml_type, ggml_type, int64_t, int64_t) {
    return true;
}

static ggml_backend_t new_backend(ggml_backend_dev_t, const char *) {
    static ggml_guid guid = { 1 };

    ggml_backend_i iface = {};

    iface.get_name      = [](ggml_backend_t) { return "CUDA0"; };
    iface.free          = [](ggml_backend_t backend) { delete backend; };
    iface.graph_compute = queue_graph;
    iface.synchronize = [](ggml_backend_t backend) { wait_on_host({ &stream_of(backend), stream_of(backend).end() }); };

    iface.set_tensor_async = [](ggml_backend_t backend, ggml_tensor * t, const void * data, size_t at, size_t size) {
        queue_copy(backend, (char *) t->data + at, data, size);
    };
    iface.get_tensor_async = [](ggml_backend_t backend, const ggml_tensor * t, void * data, size_t at, size_t size) {
        queue_copy(backend, data, (const char *) t->data + at, size);
    };
    iface.event_record = [](ggml_backend_t backend, ggml_backend_event_t e) {
        *(event *) e->context = { &stream_of(backend), stream_of(backend).end() };
    };
    iface.event_wait = [](ggml_backend_t backend, ggml_backend_event_t e) {
        stream_of(backend).work.push_back([recorded = *(event *) e->context] { recorded.wait(); });
    };

    return new ggml_backend{ &guid, iface, &device, &streams.emplace_back() };
}

static void init_memory(ggml_backend_buffer_type & buft) {
    buft.device         = &device;
    buft.iface.get_name = [](ggml_backend_buffer_type_t of) { return of == &device_memory ? "CUDA0" : "CUDA_Host"; };
    buft.iface.is_host  = [](ggml_backend_buffer_type_t of) { return of == &pinned_memory; };
    buft.iface.get_alignment = [](ggml_backend_buffer_type_t) { return (size_t) 64; };
    buft.iface.alloc_buffer  = [](ggml_backend_buffer_type_t of, size_t size) {
        ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);

        buffer->buft = of;
        return buffer;
    };
}

extern "C" ggml_backend_reg_t ggml_backend_init() {
    init_memory(device_memory);
    init_memory(pinned_memory);

    ggml_backend_device_i & iface = device.iface;

    iface.get_name = iface.get_description = [](ggml_backend_dev_t) { return "CUDA0"; };

    iface.get_memory = [](ggml_backend_dev_t, size_t * free, size_t * total) {
        *total = (size_t) 1 << 34;
        *free  = getenv("LAZY_DEVICE_FREE") ? atol(getenv("LAZY_DEVICE_FREE")) : *total;
    };
    iface.get_type  = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    iface.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props * props) {
        props->name = props->description = "CUDA0";
        props->type                      = GGML_BACKEND_DEVICE_TYPE_GPU;
    };
    iface.init_backend         = new_backend;
    iface.get_buffer_type      = [](ggml_backend_dev_t) { return &device_memory; };
    iface.get_host_buffer_type = [](ggml_backend_dev_t) { return &pinned_memory; };
    iface.supports_buft        = [](ggml_backend_dev_t, ggml_backend_buffer_type_t of) { return of == &device_memory; };
    iface.supports_op          = [](ggml_backend_dev_t, const ggml_tensor *) { return true; };
    iface.event_new            = [](ggml_backend_dev_t) { return new ggml_backend_event{ &device, new event }; };
    iface.event_synchronize = [](ggml_backend_dev_t, ggml_backend_event_t e) { wait_on_host(*(event *) e->context); };
    iface.event_free        = [](ggml_backend_dev_t, ggml_backend_event_t e) {
        delete (event *) e->context;
        delete e;
    };

    device.reg = &reg;

    reg.api_version            = GGML_BACKEND_API_VERSION;
    reg.iface.get_name         = [](ggml_backend_reg_t) { return "CUDA"; };
    reg.iface.get_device_count = [](ggml_backend_reg_t) { return (size_t) 1; };
    reg.iface.get_device       = [](ggml_backend_reg_t, size_t) { return &device; };
    reg.iface.get_proc_address = [](ggml_backend_reg_t, const char * name) {
        static const std::map<std::string, void *> functions = {
            { "ggml_backend_copy", (void *) copy_kernel },
            { "ggml_backend_fattn_skips_tail", (void *) skips_tail },
            { "ggml_backend_guess", (void *) guess_kernel },
            { "ggml_backend_shortlist", (void *) shortlist_kernel },
        };

        return functions.count(name) ? functions.at(name) : nullptr;
    };

    return &reg;
}
