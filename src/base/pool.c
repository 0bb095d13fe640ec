#include "base/pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/spin.h"
#include "base/topology.h"

enum {
    CACHE_LINE = 64,
    SPINS_PER_CLOCK_READ = 32,
    /* A waiting thread spins until the first of these times, yields until the second, and then
       sleeps. Most gaps between a model's operations are shorter than the first. */
    YIELD_AFTER_NS = 30000,
    SLEEP_AFTER_NS = 500000,
};

/* ---- Waiting -------------------------------------------------------------------------------- */

/* A count of events, which threads wait to see change. */
typedef struct event {
    alignas(CACHE_LINE) atomic_uint count;
    atomic_int sleepers;
} event;

static bool spin_for(event *awaited, unsigned seen) {
    const int64_t start = hx_nanoseconds();
    for (int64_t waited = 0; waited < SLEEP_AFTER_NS; waited = hx_nanoseconds() - start) {
        for (int spin = 0; spin < SPINS_PER_CLOCK_READ; spin++) {
            if (atomic_load(&awaited->count) != seen) {
                return true;
            }
            hx_relax();
        }
        if (waited > YIELD_AFTER_NS) {
            sched_yield();
        }
    }
    return false;
}

static void wait_for(event *awaited, unsigned seen) {
    if (atomic_load(&awaited->count) != seen || spin_for(awaited, seen)) {
        return;
    }
    atomic_fetch_add(&awaited->sleepers, 1);
    while (atomic_load(&awaited->count) == seen) {
        syscall(SYS_futex, &awaited->count, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    }
    atomic_fetch_sub(&awaited->sleepers, 1);
}

static void announce(event *happened, int64_t most_woken) {
    atomic_fetch_add(&happened->count, 1);
    if (atomic_load(&happened->sleepers) > 0) {
        const int woken = (int)hx_min(most_woken, INT_MAX);
        syscall(SYS_futex, &happened->count, FUTEX_WAKE_PRIVATE, woken, NULL, NULL, 0);
    }
}

/* ---- Jobs ----------------------------------------------------------------------------------- */

typedef struct worker {
    hx_pool *pool;
    pthread_t handle;
    int32_t index;
} worker;

struct hx_pool {
    /* Only a thread that has claimed a task reads the job, which can't change until it is done. */
    alignas(CACHE_LINE) _Atomic int64_t unclaimed;
    hx_task *task;
    void *context;
    int64_t count;

    alignas(CACHE_LINE) _Atomic int64_t unfinished;
    event started;
    event finished;

    alignas(CACHE_LINE) atomic_bool closing;
    int32_t threads;
    int32_t wanted_threads;
    hx_topology topology;
    worker workers[];
};

static void run_tasks(hx_pool *pool, int32_t thread) {
    int64_t done = 0;
    for (int64_t left; (left = atomic_fetch_sub(&pool->unclaimed, 1)) > 0; done++) {
        pool->task(pool->context, pool->count - left, thread);
    }
    if (done > 0 && atomic_fetch_sub(&pool->unfinished, done) == done) {
        announce(&pool->finished, 1);
    }
}

static void *work(void *argument) {
    const worker *self = argument;
    hx_pool *pool = self->pool;
    hx_settle_thread(&pool->topology, pool->wanted_threads);
    for (;;) {
        const unsigned seen = atomic_load(&pool->started.count);
        if (atomic_load(&pool->closing)) {
            return NULL;
        }
        run_tasks(pool, self->index);
        wait_for(&pool->started, seen);
    }
}

void hx_pool_for(hx_pool *pool, int64_t count, hx_task *task, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int64_t index = 0; index < count; index++) {
            task(context, index, 0);
        }
        return;
    }
    const unsigned seen = atomic_load(&pool->finished.count);
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    announce(&pool->started, count - 1);
    run_tasks(pool, 0);
    wait_for(&pool->finished, seen);
}

/* ---- Phases --------------------------------------------------------------------------------- */

typedef struct phased_job {
    const hx_phases *phases;
    void *context;
    event prepared;
    alignas(CACHE_LINE) _Atomic int64_t finished_first;
} phased_job;

/* Tasks are handed out in order, so those that one waits for all have their threads. */
static void run_in_phase(void *context, int64_t index, int32_t thread) {
    phased_job *job = context;
    const hx_phases *phases = job->phases;
    if (index < phases->first_count) {
        phases->first(job->context, index, thread);
        if (atomic_fetch_add(&job->finished_first, 1) + 1 == phases->first_count) {
            announce(&job->prepared, INT_MAX);
        }
        return;
    }
    index -= phases->first_count;
    int64_t turn = 0;
    while (atomic_load(&job->prepared.count) == 0 && phases->meanwhile(job->context, index, turn)) {
        turn++;
    }
    wait_for(&job->prepared, 0);
    phases->second(job->context, index, thread);
}

void hx_pool_for_phases(hx_pool *pool, const hx_phases *phases, void *context) {
    if (phases->second_count <= 1) { /* a job would only hand it to another thread */
        hx_pool_for(pool, phases->first_count, phases->first, context);
        hx_pool_for(pool, phases->second_count, phases->second, context);
        return;
    }
    phased_job job = {.phases = phases, .context = context};
    hx_pool_for(pool, phases->first_count + phases->second_count, run_in_phase, &job);
}

/* ---- Teams ---------------------------------------------------------------------------------- */

typedef struct team_job {
    event released;
    atomic_int arrived;
    int32_t count;
    void (*function)(void *context, const hx_team *team);
    void *context;
} team_job;

static void barrier(void *context) {
    team_job *job = context;
    const unsigned seen = atomic_load(&job->released.count);
    if (atomic_fetch_add(&job->arrived, 1) + 1 == job->count) {
        atomic_store(&job->arrived, 0);
        announce(&job->released, job->count);
    } else {
        wait_for(&job->released, seen);
    }
}

/* A member that waits at the barrier keeps its thread, so the other members go to other threads. */
static void run_member(void *context, int64_t index, int32_t thread) {
    (void)thread;
    team_job *job = context;
    job->function(job->context, &(hx_team){(int32_t)index, job->count, barrier, job});
}

void hx_pool_run(hx_pool *pool, void (*function)(void *context, const hx_team *team),
                 void *context) {
    team_job job = {.count = pool->threads, .function = function, .context = context};
    hx_pool_for(pool, pool->threads, run_member, &job);
}

/* ---- Life ----------------------------------------------------------------------------------- */

hx_status hx_pool_create(int32_t threads, hx_pool **pool) {
    *pool = NULL;
    threads = threads > 0 ? threads : hx_default_threads();
    const size_t bytes = sizeof(hx_pool) + (size_t)threads * sizeof(worker);
    hx_pool *created = aligned_alloc(CACHE_LINE, (size_t)hx_round_up((int64_t)bytes, CACHE_LINE));
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a pool of %d threads", threads);
    }
    memset(created, 0, bytes);
    created->wanted_threads = threads;
    created->topology = threads > 1 ? hx_own_topology() : created->topology;
    for (created->threads = 1; created->threads < threads; created->threads++) {
        worker *next = &created->workers[created->threads];
        *next = (worker){.pool = created, .index = created->threads};
        const int error = pthread_create(&next->handle, NULL, work, next);
        if (error != 0) {
            hx_pool_destroy(created);
            return HX_FAIL(HX_ERROR_MEMORY, "can't start %d threads (%s); ask for fewer", threads,
                           strerror(error));
        }
    }
    *pool = created;
    return HX_OK;
}

void hx_pool_destroy(hx_pool *pool) {
    if (!pool) {
        return;
    }
    atomic_store(&pool->closing, true);
    announce(&pool->started, pool->threads);
    for (int32_t index = 1; index < pool->threads; index++) {
        pthread_join(pool->workers[index].handle, NULL);
    }
    free(pool);
}

int32_t hx_pool_threads(const hx_pool *pool) {
    return pool->threads;
}
