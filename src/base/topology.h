/* Which of a machine's CPUs are worth a thread, and where their memory is. */
#ifndef HX_BASE_TOPOLOGY_H
#define HX_BASE_TOPOLOGY_H

#include <sched.h>

#include "base/common.h"

#define HX_CPUS_FOLDER "/sys/devices/system/cpu"

typedef struct hx_topology {
    cpu_set_t cpus; /* those of the cores that help, with their SMT siblings */
    int32_t cores;
    uint64_t nodes; /* a bit for each of the first 64 NUMA nodes that has such a core */
} hx_topology;

/* Of the `allowed` CPUs, leaves out those on slow cores. Tasks even out a smaller difference, but
 * the others would wait for a core of under half their speed, or outside their third-level cache.
 * A CPU that `folder` doesn't describe is a core of its own. */
hx_topology hx_read_topology(const char *folder, const cpu_set_t *allowed);

/* For the calling thread's affinity mask. If that is too large to read, `cpus` is empty. */
hx_topology hx_own_topology(void);

/* One for each core, as far as the cgroup quota can keep them busy. */
int32_t hx_default_threads(void);

/* Keeps the calling thread, as one of so many, to the cores that help if they can hold all. Has the
 * pages that it touches first interleaved over their nodes, unless it has a memory policy. */
void hx_settle_thread(const hx_topology *topology, int32_t threads);

#endif
