#include "llama-checkpoints.h"

#include "llama-context.h"
#include "llama-io.h"
#include "llama-memory-parts.h"
#include "llama-model.h"

#include <algorithm>
#include <cstring>

// by default, the checkpoints take at most a fiftieth of what the weights do, and a quarter of what a GPU has free
static constexpr size_t WEIGHTS_PER_CHECKPOINT_BYTE = 50;
static constexpr size_t FREE_PER_CHECKPOINT_BYTE    = 4;

// Writes a state to a room, or reads it from there. The rows move only once run() is called.
class llama_checkpoints::transfer : public llama_io_write_i, public llama_io_read_i {
  public:
    transfer(const llama_checkpoints & owner, room & kept) : owner(owner), kept(kept), copies(owner.devices.size()) {}

    void write(const void * src, size_t size) override {
        kept.header.resize(n_done + size);
        memcpy(kept.header.data() + n_done, src, size);
        n_done += size;
    }

    void read(void * dst, size_t size) override {
        GGML_ASSERT(n_done + size <= kept.header.size());
        memcpy(dst, kept.header.data() + n_done, size);
        n_done += size;
    }

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override { add(tensor, offset, size, true); }

    void read_tensor(ggml_tensor * tensor, size_t offset, size_t size) override { add(tensor, offset, size, false); }

    size_t n_bytes() override { return n_done; }

    void run() const {
        for (size_t i = 0; i < copies.size(); ++i) {
            if (const device & dev = owner.devices[i]; dev.copy) {
                dev.copy(dev.backend, copies[i].data(), copies[i].size());
                continue;
            }
            for (const ggml_copy & copy : copies[i]) {
                memcpy(copy.dst, copy.src, copy.size);
            }
        }
    }

  private:
    const llama_checkpoints & owner;
    room &                    kept;

    std::vector<std::vector<ggml_copy>> copies;  // for each device

    size_t n_done = 0;

    void add(ggml_tensor * tensor, size_t offset, size_t size, bool saves) {
        if (size == 0) {
            return;
        }
        GGML_ASSERT(size == tensor->nb[1]);

        const place & at = owner.places.at(tensor);

        char * row   = (char *) tensor->data + offset;
        char * spare = kept.shares[at.i_device] + at.offset;

        copies[at.i_device].push_back(saves ? ggml_copy{ spare, row, size } : ggml_copy{ row, spare, size });
    }
};

static const llama_memory_recurrent * recurrent_part_of(llama_memory_i * memory) {
    // an indexer adds nothing to a checkpoint
    const auto * hybrid = dynamic_cast<llama_memory_hybrid *>(memory);

    return hybrid ? hybrid->get_mem_recr() : llama_memory_parts(memory).recr;
}

static ggml_backend_t backend_for(ggml_backend_sched_t sched, ggml_backend_buffer_type_t buft) {
    for (int i = 0; i < ggml_backend_sched_get_n_backends(sched); ++i) {
        if (ggml_backend_t backend = ggml_backend_sched_get_backend(sched, i);
            ggml_backend_get_default_buffer_type(backend) == buft) {
            return backend;
        }
    }
    return nullptr;
}

static ggml_backend_copy_t copy_function_of(ggml_backend_t backend) {
    ggml_backend_reg_t reg = backend ? ggml_backend_dev_backend_reg(ggml_backend_get_device(backend)) : nullptr;

    return reg ? (ggml_backend_copy_t) ggml_backend_reg_get_proc_address(reg, "ggml_backend_copy") : nullptr;
}

const char * llama_checkpoints::init(llama_context & ctx, int32_t n) {
    memory = ctx.get_memory();

    const std::vector<ggml_tensor *> tensors = llama_state_tensors(recurrent_part_of(memory));

    if (tensors.empty() || ctx.get_model().hparams.swa_type != LLAMA_SWA_TYPE_NONE) {
        return "a checkpoint holds more than a recurrent state";
    }

    size_t state_size = 0;

    for (const ggml_tensor * tensor : tensors) {
        ggml_backend_buffer_type_t buft = ggml_backend_buffer_get_type(tensor->buffer);

        const size_t i = std::find_if(devices.begin(), devices.end(), [&](auto & dev) { return dev.buft == buft; }) -
                         devices.begin();
        if (i == devices.size()) {
            devices.push_back({ buft });
        }

        places[tensor] = { i, devices[i].size };
        devices[i].size += llama_state_room(tensor);
        state_size += llama_state_room(tensor);
    }

    const size_t n_wanted = n < 0 ? ctx.get_model().size() / WEIGHTS_PER_CHECKPOINT_BYTE / state_size : n;

    size_t n_rooms = std::clamp<size_t>(n_wanted, 1, ctx.n_seq_max());

    for (device & dev : devices) {
        if (dev.buft == ggml_backend_cpu_buffer_type()) {
            continue;
        }

        dev.backend = backend_for(ctx.get_sched(), dev.buft);
        dev.copy    = copy_function_of(dev.backend);
        if (!dev.copy) {
            return "the backend has no kernel for it";
        }

        // --fit has left only a margin, which the backend needs for its graphs and its pool
        size_t free  = 0;
        size_t total = 0;
        ggml_backend_dev_memory(ggml_backend_get_device(dev.backend), &free, &total);
        if (n < 0) {
            n_rooms = std::min(n_rooms, free / FREE_PER_CHECKPOINT_BYTE / dev.size);
        }
    }

    if (n_rooms == 0) {
        return "too little of the GPU's memory is free";
    }

    std::vector<room> made(n_rooms);

    for (device & dev : devices) {
        char * base = llama_allocate(dev.buf, dev.buft, made.size() * dev.size);
        if (!base) {
            devices.clear();
            return "there is no memory for it";
        }
        for (size_t i = 0; i < made.size(); ++i) {
            made[i].shares.push_back(base + i * dev.size);
        }
    }

    rooms = std::move(made);

    return nullptr;
}

bool llama_checkpoints::has(llama_seq_id seq_id) const {
    return std::any_of(rooms.begin(), rooms.end(), [&](const room & r) { return r.seq_id == seq_id; });
}

llama_checkpoints::room * llama_checkpoints::room_of(llama_seq_id seq_id) {
    const auto found = std::find_if(rooms.begin(), rooms.end(), [&](const room & r) { return r.seq_id == seq_id; });

    return found == rooms.end() ? nullptr : &*found;
}

bool llama_checkpoints::save(llama_seq_id seq_id, llama_guess * launcher) {
    drop(seq_id);

    room * kept = room_of(-1);
    if (!kept) {
        return false;
    }
    kept->seq_id = seq_id;

    transfer io(*this, *kept);
    memory->state_write(io, seq_id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);

    if (launcher) {
        GGML_ASSERT(devices.size() == 1);
        launcher->trade_state(kept->shares[0]);
    } else {
        io.run();
    }

    LLAMA_LOG_DEBUG("checkpoint of sequence %d %s\n", seq_id, launcher ? "taken over" : "copied");

    return true;
}

void llama_checkpoints::load(llama_seq_id seq_id) {
    transfer io(*this, *room_of(seq_id));
    memory->state_read(io, seq_id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    io.run();

    LLAMA_LOG_DEBUG("checkpoint of sequence %d put back\n", seq_id);
}

void llama_checkpoints::drop(llama_seq_id seq_id) {
    if (room * kept = room_of(seq_id)) {
        kept->seq_id = -1;
    }
}

bool llama_context::checkpoint_save(llama_seq_id seq_id) {
    // a batch that is only prepared has changed nothing
    const bool launched = ahead.mctx && ahead.launched;
    const bool is_aside = launched && ahead.guess->holds_state() && ahead.mctx->get_ubatch().seq_id[0][0] == seq_id;

    if (launched && !is_aside) {
        prepare_discard();
    }

    // the memory may have to work on a snapshot before it can be read
    if (cparams.n_rs_seq > 0) {
        synchronize();
    }

    return checkpoints.save(seq_id, is_aside ? ahead.guess.get() : nullptr);
}

const char * llama_checkpoints_init(llama_context * ctx, int32_t n) {
    return ctx->checkpoints.init(*ctx, n);
}

bool llama_checkpoint_save(llama_context * ctx, llama_seq_id seq_id) {
    return ctx->checkpoints.enabled() && ctx->checkpoint_save(seq_id);
}

bool llama_checkpoint_load(llama_context * ctx, llama_seq_id seq_id) {
    if (!ctx->checkpoints.has(seq_id)) {
        return false;
    }

    ctx->prepare_discard();
    ctx->checkpoints.load(seq_id);

    return true;
}

void llama_checkpoint_drop(llama_context * ctx, llama_seq_id seq_id) {
    ctx->checkpoints.drop(seq_id);
}

bool llama_checkpoint_exists(const llama_context * ctx, llama_seq_id seq_id) {
    return ctx->checkpoints.has(seq_id);
}
