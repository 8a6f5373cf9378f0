#include "ggml-affinity.h"

#if defined(__linux__) && !defined(__ANDROID__)

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <csignal>
#include <mutex>
#include <utility>

// Linux keeps CPUs for each thread, and none for the process. So an idle thread holds the set that the pinned thread
// gave up, and whatever moves the whole process, such as `taskset -a` or a cpuset, moves that thread too.
static pthread_t  keeper;
static bool       has_keeper = false;
static cpu_set_t  pinned;
static std::mutex mutex;

static thread_local bool is_pinned = false;

static void * keep(void *) {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    while (true) {
        pause();
    }
    return nullptr;
}

static void leave_the_pin() {
    const std::lock_guard<std::mutex> lock(mutex);

    cpu_set_t own, given, inherited;
    if (has_keeper && sched_getaffinity(0, sizeof(own), &own) == 0 &&
        pthread_getaffinity_np(keeper, sizeof(given), &given) == 0) {
        CPU_AND(&inherited, &pinned, &given);
        if (CPU_EQUAL(&own, &inherited)) {
            sched_setaffinity(0, sizeof(given), &given);
        }
    }
}

bool ggml_affinity_pin(const int * cpus, size_t n_cpus) {
    ggml_affinity_release();

    const std::lock_guard<std::mutex> lock(mutex);

    has_keeper = has_keeper || pthread_create(&keeper, nullptr, keep, nullptr) == 0;

    CPU_ZERO(&pinned);
    for (size_t i = 0; i < n_cpus; ++i) {
        CPU_SET(cpus[i], &pinned);
    }

    cpu_set_t given;
    is_pinned = has_keeper && sched_getaffinity(0, sizeof(given), &given) == 0 &&
                pthread_setaffinity_np(keeper, sizeof(given), &given) == 0 &&
                sched_setaffinity(0, sizeof(pinned), &pinned) == 0;
    return is_pinned;
}

void ggml_affinity_release() {
    if (std::exchange(is_pinned, false)) {
        leave_the_pin();
    }
}

void ggml_affinity_join() {
    static thread_local bool joined = false;

    if (!std::exchange(joined, true)) {
        leave_the_pin();
    }
}

#else

bool ggml_affinity_pin(const int *, size_t) {
    return false;
}

void ggml_affinity_release() {}

void ggml_affinity_join() {}

#endif
