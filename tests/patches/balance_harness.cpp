// Prints the percentage of steps that the server would launch from a guess, given the time of a step, the steps
// between two interruptions, how long after a step each interruption comes, and the cost of a launch.
// Times are in microseconds.
#include "../tools/server/server-ahead.h"

#include <cstdio>
#include <cstdlib>

int main(int, char ** argv) {
    const int t_step = atoi(argv[1]), n_between = atoi(argv[2]), t_idle = atoi(argv[3]);

    server_ahead_balance balance;
    int64_t t_now = 0;
    int n_launched = 0;
    for (int step = 1; step <= 10000; ++step) {
        n_launched += balance.pays();
        balance.on_step(t_now += t_step, t_step, atoi(argv[4]));
        if (step % n_between == 0) {
            balance.on_interruption(t_now += t_idle);
        }
    }
    printf("%d\n", n_launched / 100);
}
