#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

// Whether it pays to launch steps from a guess. Each that is used saves the host's time between two steps. But a stop,
// a new task or a draft throws one away, and what comes next has to wait for it. Both are counted whether or not steps
// are being launched, so the answer follows the load. Times are in microseconds.
class server_ahead_balance {
public:
    static bool can_pay(int64_t t_cost) { return t_cost < T_SAVED; }

    bool pays() const { return t_balance >= 0 && t_step <= T_STEP_MAX; }

    // a step has ended, after which one more could have been launched at a cost of `t_cost` to the device
    void on_step(int64_t t_now, int64_t t_taken, int64_t t_cost) {
        t_step    = t_taken;
        t_end     = t_now + t_step;
        credit(T_SAVED - t_cost);
    }

    // The same after drafts, where the saving varies and is known only later. `t_taken` is 0 if the step itself was
    // launched ahead, and so could not be timed.
    void on_draft_step(int64_t t_now, int64_t t_taken) {
        t_step = t_taken > 0 ? t_taken : t_step;
        t_end  = t_now + t_step;
        credit(0);
    }

    // the step that could have been launched after drafts is used, and would have been running until now
    void on_use(int64_t t_now) {
        credit(t_step - std::max<int64_t>(t_end - t_now, 0));
    }

    // the step that could have been launched will not be used
    void on_interruption(int64_t t_now) {
        t_balance -= std::max<int64_t>(t_end - t_now, 0);
        t_end      = 0;
    }

private:
    static constexpr int64_t T_SAVED      = 100;
    static constexpr int64_t T_STEP_MAX   = 10*1000;
    static constexpr int64_t N_REMEMBERED = 2; // interruptions

    int64_t t_balance = 0;
    int64_t t_step    = 0;
    int64_t t_end     = 0; // of the step that could have been launched

    void credit(int64_t t_saved) {
        t_balance = std::clamp(t_balance + t_saved, -N_REMEMBERED*t_step, N_REMEMBERED*t_step);
    }
};

// The `n` tokens that follow `text` if it goes on repeating itself, which is when n-gram drafts are accepted. They come
// from after the longest earlier match of its end, and the latest of those. Empty if not even `n_match_min` tokens match.
inline std::vector<int32_t> server_foresee(std::vector<int32_t> text, size_t n, size_t n_match_min) {
    const size_t n_enough = std::max<size_t>(n_match_min, 32);
    const size_t size     = text.size();

    size_t n_best = 0;
    size_t source = 0;

    for (size_t end = size; end-- > 1 && n_best < n_enough;) {
        size_t n_match = 0;
        while (n_match < std::min(end, n_enough) && text[end - 1 - n_match] == text[size - 1 - n_match]) {
            n_match++;
        }
        if (n_match > n_best) {
            n_best = n_match;
            source = end;
        }
    }

    if (n_best < n_match_min) {
        return {};
    }

    // a short period runs into its own copy
    for (size_t i = 0; i < n; ++i) {
        text.push_back(text[source + i]);
    }

    return { text.begin() + size, text.end() };
}
