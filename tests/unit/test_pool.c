/* The thread pool. Tasks share plain variables, so that ThreadSanitizer checks its ordering. */
#include <ftw.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <pthread.h>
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
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/limits.h"
#include "base/pool.h"
#include "base/topology.h"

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

/* ---- Phases --------------------------------------------------------------------------------- */

enum { MOST_FIRST = 9 };

typedef struct handover {
    int64_t first_count;
    int prepared[MOST_FIRST];
    int seen[MOST_TASKS]; /* how many of those each second task found done */
    int64_t turns[MOST_TASKS];
    atomic_int faults;
} handover;

static void prepare(void *context, int64_t index, int32_t thread) {
    (void)thread;
    handover *shared = context;
    usleep(index == 0 && shared->first_count == MOST_FIRST ? PAST_SPINNING_US : 1);
    shared->prepared[index]++;
}

static bool take_turn(void *context, int64_t index, int64_t turn) {
    handover *shared = context;
    shared->faults += turn != shared->turns[index]++ || turn > 2 || shared->seen[index] != 0;
    return turn < 2;
}

static void count_prepared(void *context, int64_t index, int32_t thread) {
    (void)thread;
    handover *shared = context;
    for (int64_t i = 0; i < shared->first_count; i++) {
        shared->seen[index] += shared->prepared[i];
    }
}

static void a_second_phase_sees_all_of_the_first(void **state) {
    (void)state;
    for (size_t i = 0; i < HX_COUNT_OF(THREAD_COUNTS); i++) {
        hx_pool *pool = new_pool(THREAD_COUNTS[i]);
        for (int count = 0; count < MOST_TASKS; count += 1 + count / 4) {
            handover shared = {.first_count = 1 + count % MOST_FIRST};
            const hx_phases phases = {shared.first_count, prepare, count, count_prepared,
                                      take_turn};
            hx_pool_for_phases(pool, &phases, &shared);
            assert_int_equal(shared.faults, 0);
            for (int task = 0; task < MOST_TASKS; task++) {
                assert_int_equal(shared.seen[task], task < count ? shared.first_count : 0);
            }
        }
        hx_pool_destroy(pool);
    }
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

/* ---- Topologies ----------------------------------------------------------------------------- */

/* Neighbouring CPUs of one kind. Their siblings are `apart`; a capacity of 0 is not told. */
typedef struct cluster {
    int first;
    int cores;
    int apart;
    int node;
    int capacity;
    bool lacks_l3;
} cluster;

static void put_cpu_file(const char *root, int cpu, const char *name, const char *text) {
    char path[64];
    snprintf(path, sizeof path, "cpu%d/%s", cpu, name);
    put_file(root, path, text);
}

static void put_cluster(const char *root, const cluster *c) {
    for (int i = 0; i < c->cores * (c->apart ? 2 : 1); i++) {
        const int core = c->first + i % c->cores * (c->apart == 1 ? 2 : 1);
        const int cpu = core + i / c->cores * c->apart;
        char text[32];
        snprintf(text, sizeof text, "%d%c%d\n", core, c->apart == 1 ? '-' : ',', core + c->apart);
        put_cpu_file(root, cpu, "topology/thread_siblings_list", text);
        snprintf(text, sizeof text, "node%d/cpulist", c->node);
        put_cpu_file(root, cpu, text, "");
        snprintf(text, sizeof text, "%d\n", c->capacity);
        put_cpu_file(root, cpu, c->capacity ? "cpu_capacity" : "online", text);
        put_cpu_file(root, cpu, c->lacks_l3 ? "cache/index2/level" : "cache/index3/level",
                     c->lacks_l3 ? "2\n" : "3\n");
    }
}

static cpu_set_t cpus_of(uint64_t mask) {
    cpu_set_t cpus = {0};
    for (; mask; mask &= mask - 1) {
        CPU_SET(__builtin_ctzll(mask), &cpus);
    }
    return cpus;
}

static void the_cores_that_help_are_found(void **state) {
    (void)state;
    static const cluster UNTOLD[] = {{0}};
    static const cluster SOCKETS[] = {{0, 4, 8, .node = 0}, {4, 4, 8, .node = 12}, {0}};
    static const cluster LITTLE[] = {{0, 4, .capacity = 414}, {4, 4, .capacity = 1024}, {0}};
    static const cluster MIDDLE[] = {{0, 4, .capacity = 718}, {4, 4, .capacity = 1024}, {0}};
    static const cluster LAPTOP[] = {
        {0, 2, .apart = 1}, {4, .cores = 8}, {12, 2, .lacks_l3 = true}, {0}};
    static const struct {
        const cluster *machine;
        uint64_t allowed, cpus;
        int32_t cores;
        uint64_t nodes;
    } CASES[] = {
        {UNTOLD, 0x3d, 0x3d, 5, 0},           {SOCKETS, 0xffff, 0xffff, 8, 0x1001},
        {SOCKETS, 0xf0f0, 0xf0f0, 4, 0x1000}, {SOCKETS, 0x0701, 0x0701, 3, 1},
        {LITTLE, 0xff, 0xf0, 4, 1},           {LITTLE, 0x0f, 0x0f, 4, 1},
        {MIDDLE, 0xff, 0xff, 8, 1},           {LAPTOP, 0x3fff, 0x0fff, 10, 1},
        {LAPTOP, 0x3000, 0x3000, 2, 1},
    };
    for (size_t i = 0; i < HX_COUNT_OF(CASES); i++) {
        char root[] = "/tmp/hexpert-cpus-XXXXXX";
        assert_non_null(mkdtemp(root));
        for (const cluster *c = CASES[i].machine; c->cores > 0; c++) {
            put_cluster(root, c);
        }
        const cpu_set_t allowed = cpus_of(CASES[i].allowed);
        const cpu_set_t expected = cpus_of(CASES[i].cpus);
        const hx_topology found = hx_read_topology(root, &allowed);
        assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
        assert_true(CPU_EQUAL(&found.cpus, &expected));
        assert_int_equal(found.cores, CASES[i].cores);
        assert_int_equal(found.nodes, CASES[i].nodes);
    }
}

/* A thread on a machine whose one good core is this one. */
typedef struct settler {
    uint64_t nodes;
    int32_t threads;
    int policy; /* before, and then after; negative if the system won't tell */
    int cpus;
} settler;

static void *settle(void *argument) {
    settler *s = argument;
    hx_topology topology = {.cores = 1, .nodes = s->nodes};
    CPU_SET(sched_getcpu(), &topology.cpus);
    syscall(SYS_set_mempolicy, s->policy, NULL, 0UL);
    hx_settle_thread(&topology, s->threads);
    s->policy = syscall(SYS_get_mempolicy, &s->policy, NULL, 0UL, NULL, 0UL) == 0 ? s->policy : -1;
    sched_getaffinity(0, sizeof topology.cpus, &topology.cpus);
    s->cpus = CPU_COUNT(&topology.cpus);
    return NULL;
}

static settler settled(uint64_t nodes, int32_t threads, int policy) {
    settler s = {nodes, threads, policy, 0};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, settle, &s), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    return s;
}

static void threads_keep_to_the_good_cores_if_those_suffice(void **state) {
    (void)state;
    cpu_set_t all;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_int_equal(settled(1, 1, MPOL_DEFAULT).cpus, 1);
    assert_int_equal(settled(1, 2, MPOL_DEFAULT).cpus, CPU_COUNT(&all));
}

static void pages_are_interleaved_unless_a_policy_is_set(void **state) {
    (void)state;
    if (settled(1, 1, MPOL_LOCAL).policy != MPOL_LOCAL) {
        print_message("this system has no memory policies\n");
        skip();
    }
    assert_int_equal(settled(UINT64_MAX, 1, MPOL_DEFAULT).policy, MPOL_INTERLEAVE);
    assert_int_equal(settled(UINT64_MAX, 1, MPOL_LOCAL).policy, MPOL_LOCAL);
    assert_int_equal(settled(1, 1, MPOL_DEFAULT).policy, MPOL_DEFAULT);
}

int main(void) {
    alarm(120); /* a lost wake-up hangs */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(a_stalled_thread_leaves_its_share_to_others),
        cmocka_unit_test(a_second_phase_sees_all_of_the_first),
        cmocka_unit_test(a_barrier_shows_each_member_the_others_writes),
        cmocka_unit_test(an_idle_pool_comes_to_rest),
        cmocka_unit_test(the_default_follows_the_affinity_mask),
        cmocka_unit_test(cgroup_quotas_are_read),
        cmocka_unit_test(the_cores_that_help_are_found),
        cmocka_unit_test(threads_keep_to_the_good_cores_if_those_suffice),
        cmocka_unit_test(pages_are_interleaved_unless_a_policy_is_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
