#include "base/limits.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

typedef int64_t limit_reader(const char *folder);

bool hx_read_numbers(const char *folder, const char *name, int64_t numbers[2]) {
    char path[PATH_MAX];
    char line[64] = "";
    const bool fits = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path;
    FILE *file = fits ? fopen(path, "re") : NULL;
    if (file) {
        if (!fgets(line, sizeof line, file)) {
            line[0] = '\0';
        }
        fclose(file);
    }
    char *rest = NULL;
    numbers[0] = strtoll(line, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
    return rest != line;
}

static int64_t quota_of(const char *folder) {
    int64_t quota[2];
    hx_read_numbers(folder, "cpu.max", quota);
    if (quota[0] <= 0) {
        int64_t period[2];
        hx_read_numbers(folder, "cpu.cfs_quota_us", quota);
        hx_read_numbers(folder, "cpu.cfs_period_us", period);
        quota[1] = period[0];
    }
    return quota[0] > 0 && quota[1] > 0 ? (quota[0] - 1) / quota[1] + 1 : 0;
}

static int64_t memory_of(const char *folder) {
    int64_t limit[2];
    hx_read_numbers(folder, "memory.max", limit);
    if (limit[0] <= 0) {
        hx_read_numbers(folder, "memory.limit_in_bytes", limit);
    }
    return limit[0];
}

static int64_t tighter(int64_t limit, int64_t other) {
    return limit > 0 && other > 0 ? hx_min(limit, other) : hx_max(limit, other);
}

/* Every group up to the mount point counts. In a container the mount point is often the process's
 * own group, and the folders that `group` names are missing. */
static int64_t limit_along(limit_reader *limit_of, const char *root, const char *controllers,
                           const char *group) {
    char folder[PATH_MAX];
    const size_t mount_length = strlen(root) + 1 + strlen(controllers);
    if (snprintf(folder, sizeof folder, "%s/%s%s", root, controllers, group) >= PATH_MAX) {
        return 0;
    }
    int64_t limit = limit_of(folder);
    for (char *slash; (slash = strrchr(folder + mount_length, '/'));) {
        *slash = '\0';
        limit = tighter(limit, limit_of(folder));
    }
    return limit;
}

static int64_t tightest(limit_reader *limit_of, const char *membership, const char *root) {
    FILE *file = fopen(membership, "re");
    if (!file) {
        return 0;
    }
    int64_t limit = 0;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* "number:controllers:group"; v2 names none */
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        const char *group = strsep(&rest, "\n");
        if (group) {
            limit = tighter(limit, limit_along(limit_of, root, controllers, group));
        }
    }
    fclose(file);
    return limit;
}

int32_t hx_cgroup_cpus(const char *membership, const char *root) {
    return (int32_t)hx_min(tightest(quota_of, membership, root), INT32_MAX);
}

int64_t hx_cgroup_memory(const char *membership, const char *root) {
    return tightest(memory_of, membership, root);
}

int64_t hx_memory_limit(void) {
    struct rlimit space;
    const bool is_set = getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur <= INT64_MAX;
    return tighter(is_set ? (int64_t)space.rlim_cur : 0,
                   hx_cgroup_memory(HX_OWN_CGROUPS, HX_CGROUP_ROOT));
}
