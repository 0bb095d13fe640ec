/* The thread pool. Tasks share plain variables, so that ThreadSanitizer checks its ordering. */
#include <ftw.h>
#include <limits.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/limits.h"
#include "base/pool.h"

enum { MOST_THREADS = 61, MOST_TASKS = 200, PAST_SPINNING_US = 3000 };

static const int32_t THREAD_COUNTS[] = {1, 2, 3, 7, MOST_THREADS};

static hx_pool *new_pool(int32_t threads) {
    hx_pool *pool = NULL;
    assert_int_equal(hx_pool_create(threads, &pool), HX_OK);
    return pool;
}

/* ---- Tasks ---------------------------------------------------------------------------------- */

typedef struct ledger {
    int32_t threads;
    int runs[MOST_TASKS];
    bool busy[MOST_THREADS];
    atomic_int faults;
} ledger;

static void record(void *context, int64_t index, int32_t thread) {
    ledger *book = context;
    if (thread < 0 || thread >= book->threads || book->busy[thread]) {
        book->faults++;
        return;
    }
    book->busy[thread] = true;
    book->runs[index]++;
    if (index == 1) {
        usleep(1); /* lets other threads in, even on one core */
    }
    book->busy[thread] = false;
}

static void every_task_runs_once(void **state) {
    (void)state;
    for (size_t i = 0; i < HX_COUNT_OF(THREAD_COUNTS); i++) {
        hx_pool *pool = new_pool(THREAD_COUNTS[i]);
        assert_int_equal(hx_pool_threads(pool), THREAD_COUNTS[i]);
        for (int count = 0; count < MOST_TASKS; count++) {
            if (count % 50 == 49) {
                usleep(PAST_SPINNING_US);
            }
            ledger book = {.threads = THREAD_COUNTS[i]};
            hx_pool_for(pool, count, record, &book);
            assert_int_equal(book.faults, 0);
            for (int task = 0; task < MOST_TASKS; task++) {
                assert_int_equal(book.runs[task], task < count);
            }
        }
        hx_pool_destroy(pool);
    }
}

/* Task 0 ends only after all the others, so it would hang if any were bound to its thread. */
static void outlast_the_rest(void *context, int64_t index, int32_t thread) {
    (void)thread;
    atomic_int *finished = context;
    while (index == 0 && *finished < MOST_TASKS - 1) {
        usleep(PAST_SPINNING_US);
    }
    ++*finished;
}

static void a_stalled_thread_leaves_its_share_to_others(void **state) {
    (void)state;
    hx_pool *pool = new_pool(2);
    atomic_int finished = 0;
    usleep(PAST_SPINNING_US);
    hx_pool_for(pool, MOST_TASKS, outlast_the_rest, &finished);
    assert_int_equal(finished, MOST_TASKS);
    hx_pool_destroy(pool);
}

/* ---- Teams ---------------------------------------------------------------------------------- */

typedef struct relay {
    int rounds[MOST_THREADS];
    atomic_int agreements;
} relay;

enum { ROUNDS = 20 };

static void pass_rounds(void *context, const hx_team *team) {
    relay *shared = context;
    for (int round = 1; round <= ROUNDS; round++) {
        if (round == ROUNDS && team->index == 0) {
            usleep(PAST_SPINNING_US);
        }
        shared->rounds[team->index] = round;
        team->barrier(team->context);
        for (int32_t member = 0; member < team->count; member++) {
            shared->agreements += shared->rounds[member] == round;
        }
        team->barrier(team->context);
    }
}

static void a_barrier_shows_each_member_the_others_writes(void **state) {
    (void)state;
    for (size_t i = 0; i < HX_COUNT_OF(THREAD_COUNTS); i++) {
        hx_pool *pool = new_pool(THREAD_COUNTS[i]);
        for (int job = 0; job < 3; job++) {
            relay shared = {0};
            hx_pool_run(pool, pass_rounds, &shared);
            assert_int_equal(shared.agreements, ROUNDS * THREAD_COUNTS[i] * THREAD_COUNTS[i]);
        }
        hx_pool_destroy(pool);
    }
}

static void an_idle_pool_comes_to_rest(void **state) {
    (void)state;
    enum { NAP_US = 50000 };
    hx_pool *pool = new_pool(3);
    bool resting = false;
    for (int nap = 0; nap < 20 && !resting; nap++) {
        const clock_t before = clock();
        usleep(NAP_US);
        resting = clock() - before < CLOCKS_PER_SEC / 2000;
    }
    assert_true(resting);
    hx_pool_destroy(pool);
}

/* ---- The default count ---------------------------------------------------------------------- */

static void the_default_follows_the_affinity_mask(void **state) {
    (void)state;
    cpu_set_t all;
    cpu_set_t one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_in_range(hx_default_threads(), 1, CPU_COUNT(&all));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    hx_pool *pool = new_pool(0);
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
    assert_int_equal(hx_pool_threads(pool), 1);
    hx_pool_destroy(pool);
}

static void put_file(const char *root, const char *name, const char *text) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

static int32_t cpus_for(const char *root, const char *membership) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/membership", root);
    put_file(root, "membership", membership);
    return hx_cgroup_cpus(path, root);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status;
    (void)kind;
    (void)walk;
    return remove(path);
}

static void cgroup_quotas_are_read(void **state) {
    (void)state;
    char root[] = "/tmp/hexpert-cgroup-XXXXXX";
    assert_non_null(mkdtemp(root));
    put_file(root, "free/cpu.max", "max 100000\n");
    put_file(root, "outer/cpu.max", "250000 100000\n");
    put_file(root, "outer/loose/cpu.max", "800000 100000\n");
    put_file(root, "outer/tight/cpu.max", "1000 100000\n");
    put_file(root, "damaged/cpu.max", "100000 0\n");
    assert_int_equal(cpus_for(root, "0::/free\n"), 0);
    assert_int_equal(cpus_for(root, "0::/outer/loose\n"), 3);
    assert_int_equal(cpus_for(root, "0::/outer/tight\n"), 1);
    assert_int_equal(cpus_for(root, "0::/damaged\nnonsense\n"), 0);

    put_file(root, "cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    put_file(root, "cpu,cpuacct/cpu.cfs_period_us", "50000\n");
    assert_int_equal(cpus_for(root, "2:cpu,cpuacct:/\n"), 0);
    put_file(root, "cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
    assert_int_equal(cpus_for(root, "3:memory:/x\n2:cpu,cpuacct:/hidden/by/a/container\n"), 4);

    char membership[PATH_MAX];
    snprintf(membership, sizeof membership, "%s/membership", root);
    put_file(root, "membership", "0::/outer/loose\n");
    put_file(root, "outer/loose/memory.max", "max\n");
    assert_int_equal(hx_cgroup_memory(membership, root), 0);
    put_file(root, "outer/memory.max", "8589934592\n");
    assert_int_equal(hx_cgroup_memory(membership, root), 8589934592);

    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    assert_int_equal(hx_cgroup_cpus(root, root), 0);
}

int main(void) {
    alarm(120); /* a lost wake-up hangs */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(a_stalled_thread_leaves_its_share_to_others),
        cmocka_unit_test(a_barrier_shows_each_member_the_others_writes),
        cmocka_unit_test(an_idle_pool_comes_to_rest),
        cmocka_unit_test(the_default_follows_the_affinity_mask),
        cmocka_unit_test(cgroup_quotas_are_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
