#pragma once

#include "ggml-cpp.h"
#include "ggml-guess.h"
#include "llama.h"

#include <map>
#include <vector>

class llama_guess;
struct llama_memory_i;

// staging API, like llama-ext.h

// Makes room for the recurrent states of `n` sequences, where they lie. If `n` is negative, there is room for as many
// as take little beside the weights and of what is free. Returns why it cannot, or null.
LLAMA_API const char * llama_checkpoints_init(llama_context * ctx, int32_t n);

// Keeps what LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY would save, without waiting for the device or discarding a prepared
// batch. Returns false if other sequences have taken all the room.
LLAMA_API bool llama_checkpoint_save(llama_context * ctx, llama_seq_id seq_id);

// Puts back what was kept last, and goes on keeping it. The caller then removes the later tokens, as after
// llama_state_seq_set_data_ext. Returns false if the sequence has no checkpoint.
LLAMA_API bool llama_checkpoint_load(llama_context * ctx, llama_seq_id seq_id);

// Leaves the room of this sequence, if it has any, to others.
LLAMA_API void llama_checkpoint_drop(llama_context * ctx, llama_seq_id seq_id);

LLAMA_API bool llama_checkpoint_exists(const llama_context * ctx, llama_seq_id seq_id);

// The memory says what a checkpoint holds, as it does for one on the host. But each row of a tensor is copied within
// its device, by a kernel that is queued between two steps.
class llama_checkpoints {
  public:
    const char * init(llama_context & ctx, int32_t n);

    bool enabled() const { return !rooms.empty(); }

    bool has(llama_seq_id seq_id) const;

    // `launcher`, unless null, has put the state aside and launched a step that overwrites it
    bool save(llama_seq_id seq_id, llama_guess * launcher);
    void load(llama_seq_id seq_id);
    void drop(llama_seq_id seq_id);

  private:
    struct device {
        ggml_backend_buffer_type_t buft;
        ggml_backend_t             backend = nullptr;  // null for the CPU, like the next
        ggml_backend_copy_t        copy    = nullptr;
        size_t                     size    = 0;  // of its share of one state
        ggml_backend_buffer_ptr    buf     = nullptr;
    };

    struct place {
        size_t i_device;
        size_t offset;
    };

    struct room {
        llama_seq_id         seq_id = -1;
        std::vector<char *>  shares;  // for each device
        std::vector<uint8_t> header;  // all but the rows
    };

    class transfer;

    llama_memory_i * memory = nullptr;

    std::vector<device>                  devices;
    std::map<const ggml_tensor *, place> places;
    std::vector<room>                    rooms;

    room * room_of(llama_seq_id seq_id);
};
