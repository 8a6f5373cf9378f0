#include "hot-thread.h"

#include "ggml-affinity.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>
#include <vector>

#if defined(__linux__) && !defined(__ANDROID__)
#    define HOT_THREAD_SUPPORTED
#    include <sched.h>
#    include <strings.h>
#endif

static constexpr int MAX_CPU_ID = 1 << 16;

// favoured cores are a few percent ahead of the rest of their kind
static constexpr double SAME_KIND = 0.88;

common_cpu_list common_cpu_list_parse(const std::string & text) {
    common_cpu_list cpus;

    std::istringstream in(text);
    while (true) {
        int first = -1;
        if (!(in >> first)) {
            return {};
        }

        int  last = first;
        char next = '\0';
        if (in >> next && next == '-') {
            if (!(in >> last)) {
                return {};
            }
            in >> next;
        }

        if (first < 0 || last < first || last > MAX_CPU_ID || (in && next != ',')) {
            return {};
        }
        for (int cpu = first; cpu <= last; ++cpu) {
            cpus.insert(cpu);
        }
        if (!in) {
            return cpus;
        }
    }
}

std::string common_cpu_list_format(const common_cpu_list & cpus) {
    std::string text;
    for (int cpu : cpus) {
        if (!cpus.count(cpu - 1)) {
            text += (text.empty() ? "" : ",") + std::to_string(cpu);
        } else if (!cpus.count(cpu + 1)) {
            text += "-" + std::to_string(cpu);
        }
    }
    return text;
}

static std::string read_line(const std::string & path) {
    std::string line;
    std::ifstream file(path);
    std::getline(file, line);
    return line;
}

static common_cpu_list intersect(const common_cpu_list & a, const common_cpu_list & b) {
    common_cpu_list both;
    std::set_intersection(a.begin(), a.end(), b.begin(), b.end(), std::inserter(both, both.end()));
    return both;
}

// one value for each CPU; empty if any of them lacks it
static std::map<int, uint64_t> read_signal(const std::string & sysfs, const common_cpu_list & cpus, const char * name) {
    std::map<int, uint64_t> values;
    for (int cpu : cpus) {
        values[cpu] = strtoull(read_line(sysfs + "/devices/system/cpu/cpu" + std::to_string(cpu) + "/" + name).c_str(), nullptr, 10);
        if (values[cpu] == 0) {
            return {};
        }
    }
    return values;
}

static void keep_best(common_cpu_list & cpus, const std::map<int, uint64_t> & values) {
    uint64_t best = 0;
    for (const auto & entry : values) {
        best = std::max(best, entry.second);
    }
    for (const auto & entry : values) {
        if (entry.second < SAME_KIND*best) {
            cpus.erase(entry.first);
        }
    }
}

static common_cpu_list read_online(const std::string & sysfs) {
    return common_cpu_list_parse(read_line(sysfs + "/devices/system/cpu/online"));
}

common_cpu_list common_cpu_fastest(const std::string & sysfs) {
    common_cpu_list cpus = read_online(sysfs);

    // Intel names its core types
    const common_cpu_list p_cores = intersect(cpus, common_cpu_list_parse(read_line(sysfs + "/devices/cpu_core/cpus")));
    if (!p_cores.empty() && p_cores != cpus) {
        return p_cores;
    }

    keep_best(cpus, read_signal(sysfs, cpus, "cpu_capacity"));
    keep_best(cpus, read_signal(sysfs, cpus, "cpufreq/cpuinfo_max_freq"));

    // on AMD highest_perf ranks identical cores; base_frequency exists only with intel_pstate
    if (!read_signal(sysfs, cpus, "cpufreq/base_frequency").empty()) {
        keep_best(cpus, read_signal(sysfs, cpus, "acpi_cppc/highest_perf"));
    }

    return cpus;
}

static common_hot_thread_plan not_pinned(const std::string & reason, bool warning = false) {
    return { {}, "hot thread not pinned: " + reason, warning };
}

common_hot_thread_plan common_hot_thread_decide(const std::string & setting, const std::string & sysfs, const common_cpu_list & allowed) {
    if (setting == "off") {
        return not_pinned("LLAMA_PIN_HOT_THREAD is off");
    }

    const bool is_auto = setting.empty() || setting == "auto";

    const common_cpu_list wanted = is_auto ? common_cpu_fastest(sysfs) : common_cpu_list_parse(setting);
    if (wanted.empty()) {
        return is_auto ? not_pinned("no CPU topology in " + sysfs)
                       : not_pinned("LLAMA_PIN_HOT_THREAD='" + setting + "' is not auto, off or a CPU list such as 4-5", true);
    }
    if (is_auto && wanted == read_online(sysfs)) {
        return not_pinned("all CPUs are of one kind");
    }

    const std::string origin = is_auto ? "the performance cores" : "the CPUs in LLAMA_PIN_HOT_THREAD";

    const common_cpu_list cpus = intersect(wanted, allowed);
    if (cpus.empty()) {
        return not_pinned(origin + " are outside its affinity, " + common_cpu_list_format(allowed), !is_auto);
    }
    if (cpus == allowed) {
        return not_pinned("it is already confined to " + origin);
    }

    return { cpus, "hot thread pinned to CPUs " + common_cpu_list_format(cpus) + " (" + origin + ")", false };
}

#ifdef HOT_THREAD_SUPPORTED

static std::string env_or(const char * name, const char * fallback) {
    const char * value = getenv(name);
    return value && *value ? value : fallback;
}

static bool openmp_binds() {
    const std::string bind = env_or("OMP_PROC_BIND", "");
    if (!bind.empty()) {
        return strcasecmp(bind.c_str(), "false") != 0;
    }
    return !(env_or("OMP_PLACES", "") + env_or("GOMP_CPU_AFFINITY", "") + env_or("KMP_AFFINITY", "")).empty();
}

common_hot_thread_plan common_hot_thread_pin(bool has_cpu_mask, bool has_numa) {
    common_hot_thread_release();

    if (has_cpu_mask || has_numa || openmp_binds()) {
        return not_pinned(std::string("threads are placed by ") + (has_cpu_mask ? "--cpu-mask" : has_numa ? "--numa" : "OpenMP"));
    }

    cpu_set_t given;
    if (sched_getaffinity(0, sizeof(given), &given) != 0) {
        return not_pinned("its affinity cannot be read");
    }

    common_cpu_list allowed;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (CPU_ISSET(cpu, &given)) {
            allowed.insert(cpu);
        }
    }

    const auto plan = common_hot_thread_decide(env_or("LLAMA_PIN_HOT_THREAD", "auto"), env_or("LLAMA_SYSFS_ROOT", "/sys"), allowed);
    if (plan.cpus.empty()) {
        return plan;
    }

    const std::vector<int> cpus(plan.cpus.begin(), plan.cpus.end());
    if (!ggml_affinity_pin(cpus.data(), cpus.size())) {
        return not_pinned("the system refused CPUs " + common_cpu_list_format(plan.cpus), true);
    }

    return plan;
}

#else

common_hot_thread_plan common_hot_thread_pin(bool /*has_cpu_mask*/, bool /*has_numa*/) {
    return not_pinned("needs Linux");
}

#endif

void common_hot_thread_release() {
    ggml_affinity_release();
}
