#pragma once

#include "server-fast-paths.h"
#include "server-queue.h"

#include <functional>
#include <utility>
#include <vector>

// One call of the model. Times are in microseconds.
struct server_step {
    bool only_generates;  // each busy slot has one token and its draft, so the next step may be the same
    bool overlapped;      // the step before it was like that too, and short

    int64_t t_start  = 0;
    int64_t t_launch = 0;  // how long the launch took
    bool    launched = false;

    int64_t elapsed() const { return ggml_time_us() - t_start; }
};

// The device is idle between two steps, so no other thread is woken there while the steps are short. The tokens of a
// step are streamed once the next one is launched, and the queue's helper is left asleep.
//
// Slot and Batch are the server's own types, which no header declares.
template <typename Slot, typename Batch>
class server_overlap {
  public:
    server_overlap(server_queue & tasks, server_response & results, const std::vector<Slot> & slots,
                   const Batch & batch) : tasks(tasks), results(results), slots(slots), batch(batch) {}

    void init(const llama_model * model, bool has_draft_model) {
        mode = server_fast_paths::setting("LLAMA_SERVER_OVERLAP");

        const char * obstacle = mode == 0                                     ? "LLAMA_SERVER_OVERLAP=0" :
                                mode < 0 && llama_model_n_devices(model) == 0 ? "there is no GPU" :
                                has_draft_model ? "a draft model works between the steps" :
                                                  nullptr;

        if (!server_fast_paths::log("server-overlap", obstacle)) {
            mode = 0;
        }
        fast_paths.init(model);
    }

    bool enabled() const { return mode != 0; }

    // Sends a streamed token, now or after the next launch.
    void send(server_task_result_ptr && result) {
        held.push_back(std::move(result));
        if (!active) {
            flush();
        }
    }

    // Must come before any other result is sent, and before anything slow.
    void flush() {
        for (auto & result : held) {
            results.send(std::move(result));
        }
        held.clear();
    }

    // Any task but the next step may take long, or change what that step is.
    void on_task(const server_task & task, bool is_yielding) {
        if (!is_yielding && task.type != SERVER_TASK_TYPE_NEXT_RESPONSE) {
            flush();
            active = false;
        }
    }

    // Does work between two steps.
    void between_steps(std::function<void()> && work) {
        if (active) {
            work();
        } else {
            tasks.yield_to_queue(std::move(work));
        }
    }

    // `work` launches the batch, calls on_launch, and waits for the device.
    void run_step(const std::function<void(server_step &)> & work) {
        // a batch of another size needs a new graph, which is too long for the held tokens to wait
        const bool same_size      = std::exchange(n_tokens, batch.size()) == batch.size();
        const bool only_generates = enabled() && batch_only_generates();

        server_step step = { only_generates, active && only_generates && same_size };

        const auto timed = [&]() {
            step.t_start = ggml_time_us();
            work(step);

            // where the launch is most of the step, as on a CPU, holding tokens back would only delay them
            const int64_t t_step = step.elapsed();
            active =
                only_generates && step.launched && (mode > 0 || (t_step < T_STEP_MAX && 2 * step.t_launch < t_step));
        };

        if (step.overlapped) {
            timed();
        } else {
            flush();
            tasks.yield_to_queue(timed);
        }
    }

    void on_launch(server_step & step, bool launched) {
        step.t_launch = step.elapsed();
        step.launched = launched;
        flush();
        fast_paths.log_news();
    }

  private:
    static constexpr int64_t T_STEP_MAX = 50 * 1000;

    server_queue &            tasks;
    server_response &         results;
    const std::vector<Slot> & slots;
    const Batch &             batch;

    server_fast_paths fast_paths;

    int     mode     = -1;     // LLAMA_SERVER_OVERLAP: 0 never, 1 even for slow or synchronous steps
    bool    active   = false;  // the last step only generated, was short, and ran asynchronously
    int32_t n_tokens = 0;      // of the last step

    std::vector<server_task_result_ptr> held;

    bool batch_only_generates() const {
        int32_t n_expected = 0;
        for (const Slot & slot : slots) {
            if (!slot.is_processing()) {
                continue;
            }
            if (slot.state != decltype(slot.state)::SLOT_STATE_GENERATING || slot.audio_stream ||
                (slot.task->type != SERVER_TASK_TYPE_COMPLETION && slot.task->type != SERVER_TASK_TYPE_INFILL)) {
                return false;
            }
            n_expected += 1 + slot.spec_draft.size();
        }
        return n_expected == batch.size() && n_expected == batch.view.size();
    }
};
