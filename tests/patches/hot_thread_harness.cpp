// usage: harness SYSFS SETTING ALLOWED
// Prints the fastest CPUs, those that the thread would be pinned to, whether that warns, and the message.
#include "hot-thread.h"

#include <cstdio>

int main(int, char ** argv) {
    const auto plan = common_hot_thread_decide(argv[2], argv[1], common_cpu_list_parse(argv[3]));
    printf("%s\n%s\n%d\n%s\n%s\n", common_cpu_list_format(common_cpu_fastest(argv[1])).c_str(),
           common_cpu_list_format(plan.cpus).c_str(), plan.warning, plan.message.c_str(),
           common_hot_thread_pin(true, false).message.c_str());
}
