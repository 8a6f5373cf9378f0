// Prints the percentage of steps after drafts that the server would launch ahead. It takes the GPU's time for a step,
// the host's after accepted drafts and after rejected ones, in microseconds, and a pattern of right (1) and wrong (0)
// foresight that repeats.
#include "../tools/server/server-ahead.h"

#include <cstdio>
#include <cstdlib>
#include <string>

int main(int, char ** argv) {
    const int t_step = atoi(argv[1]), t_accept = atoi(argv[2]), t_reject = atoi(argv[3]);
    const std::string pattern = argv[4];

    server_ahead_balance balance;
    int64_t t_now = 0;
    int n_launched = 0;
    bool under_way = false;
    for (int step = 0; step < 10000; ++step) {
        const bool launch = balance.pays(), right = pattern[step % pattern.size()] == '1';
        balance.on_draft_step(t_now += t_step, under_way ? 0 : t_step);
        right ? balance.on_use(t_now += t_accept) : balance.on_interruption(t_now += t_reject);
        under_way = launch && right;
        n_launched += launch;
    }
    printf("%d\n", n_launched / 100);
}
