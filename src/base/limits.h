/* How much of the machine this process may use. */
#ifndef HX_BASE_LIMITS_H
#define HX_BASE_LIMITS_H

#include <stdbool.h>

#include "base/common.h"

#define HX_OWN_CGROUPS "/proc/self/cgroup"
#define HX_CGROUP_ROOT "/sys/fs/cgroup"

/* The bytes that the cgroup and the limit on the address space allow, or 0 if neither is set. */
int64_t hx_memory_limit(void);

/* What cgroup v1 or v2 allows: CPUs' worth of time, rounded up, and bytes. Each is 0 if there is no
 * limit. `membership` and `root` are like the two paths above. */
int32_t hx_cgroup_cpus(const char *membership, const char *root);
int64_t hx_cgroup_memory(const char *membership, const char *root);

/* Reads the two numbers that a small file of the system starts with, and gives whether it has a
 * first. What is missing or is no number counts as 0. */
bool hx_read_numbers(const char *folder, const char *name, int64_t numbers[2]);

#endif
