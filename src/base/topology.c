#include "base/topology.h"

#include <glob.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/limits.h"

enum { MOST_NODES = 64 };

typedef struct logical_cpu {
    int32_t core;     /* its first CPU */
    int32_t node;     /* negative if it is not told */
    int32_t capacity; /* relative speed; 0 if it is not told */
    bool has_l3;
} logical_cpu;

/* ---- Reading -------------------------------------------------------------------------------- */

static int32_t number_in(const char *folder, int cpu, const char *name, int32_t otherwise) {
    char path[64];
    int64_t numbers[2];
    snprintf(path, sizeof path, "cpu%d/%s", cpu, name);
    return hx_read_numbers(folder, path, numbers) ? (int32_t)numbers[0] : otherwise;
}

static int32_t node_of(const char *folder, int cpu) {
    char pattern[PATH_MAX];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/cpu%d/node[0-9]*", folder, cpu);
    if (glob(pattern, 0, NULL, &found) != 0) {
        return -1;
    }
    const long node = strtol(strrchr(found.gl_pathv[0], '/') + strlen("/node"), NULL, 10);
    globfree(&found);
    return node < MOST_NODES ? (int32_t)node : -1;
}

static logical_cpu describe(const char *folder, int cpu) {
    return (logical_cpu){
        .core = number_in(folder, cpu, "topology/thread_siblings_list", cpu),
        .node = node_of(folder, cpu),
        .capacity = number_in(folder, cpu, "cpu_capacity", 0),
        .has_l3 = number_in(folder, cpu, "cache/index3/level", 0) == 3,
    };
}

static bool is_better(const logical_cpu *a, const logical_cpu *b) {
    return a->capacity != b->capacity ? a->capacity > b->capacity : a->has_l3 > b->has_l3;
}

static bool keeps_up(const logical_cpu *cpu, const logical_cpu *best) {
    return cpu->capacity >= best->capacity / 2 && cpu->has_l3 >= best->has_l3;
}

hx_topology hx_read_topology(const char *folder, const cpu_set_t *allowed) {
    logical_cpu all[CPU_SETSIZE];
    logical_cpu best = {0};
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        all[cpu] = CPU_ISSET(cpu, allowed) ? describe(folder, cpu) : (logical_cpu){0};
        best = is_better(&all[cpu], &best) ? all[cpu] : best;
    }
    hx_topology topology = {0};
    cpu_set_t cores = {0};
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, allowed) && keeps_up(&all[cpu], &best)) {
            CPU_SET(cpu, &topology.cpus);
            CPU_SET(all[cpu].core, &cores);
            topology.nodes |= all[cpu].node < 0 ? 0 : UINT64_C(1) << all[cpu].node;
        }
    }
    topology.cores = CPU_COUNT(&cores);
    return topology;
}

hx_topology hx_own_topology(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0
               ? hx_read_topology(HX_CPUS_FOLDER, &allowed)
               : (hx_topology){.cores =
                                   (int32_t)hx_min(sysconf(_SC_NPROCESSORS_ONLN), CPU_SETSIZE)};
}

/* ---- Threads -------------------------------------------------------------------------------- */

int32_t hx_default_threads(void) {
    const int64_t cores = hx_max(hx_own_topology().cores, 1);
    const int32_t quota = hx_cgroup_cpus(HX_OWN_CGROUPS, HX_CGROUP_ROOT);
    return (int32_t)(quota > 0 ? hx_min(cores, quota) : cores);
}

/* The page cache ignores a mapping's policy, and follows that of the thread that faults. */
static void interleave_pages(uint64_t nodes) {
    int policy = MPOL_DEFAULT;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) == 0 && policy == MPOL_DEFAULT) {
        syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, &nodes, MOST_NODES + 1UL);
    }
}

/* Both are matters of speed alone, so a sandbox may refuse them. */
void hx_settle_thread(const hx_topology *topology, int32_t threads) {
    if (threads <= topology->cores) {
        sched_setaffinity(0, sizeof topology->cpus, &topology->cpus);
    }
    if (__builtin_popcountll(topology->nodes) > 1) {
        interleave_pages(topology->nodes);
    }
}
