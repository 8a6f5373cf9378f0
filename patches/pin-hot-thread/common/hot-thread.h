#pragma once

// Keeps the thread that decodes on the performance cores of a hybrid CPU.
//
// env: LLAMA_PIN_HOT_THREAD - auto (default), off, or a CPU list such as 4-5
// env: LLAMA_SYSFS_ROOT     - read the topology from this folder instead of /sys

#include <set>
#include <string>

using common_cpu_list = std::set<int>;

struct common_hot_thread_plan {
    common_cpu_list cpus;            // empty: leave the thread alone
    std::string     message;         // what is done and why, for the log
    bool            warning = false; // the user asked for something that cannot be done
};

// the kernel's list format, f.ex. "0-3,8"; empty if the text is not such a list
common_cpu_list common_cpu_list_parse(const std::string & text);
std::string     common_cpu_list_format(const common_cpu_list & cpus);

// the online CPUs of the fastest kind; all of them on a uniform CPU
common_cpu_list common_cpu_fastest(const std::string & sysfs);

// decides without touching any thread
common_hot_thread_plan common_hot_thread_decide(const std::string & setting, const std::string & sysfs, const common_cpu_list & allowed);

// pins the calling thread; the workers that it starts later still get all the CPUs of the process
common_hot_thread_plan common_hot_thread_pin(bool has_cpu_mask, bool has_numa);

// gives the calling thread its affinity back, if it was pinned
void common_hot_thread_release();
