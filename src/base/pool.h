/* A pool of threads. They spin briefly between jobs, then sleep. */
#ifndef HX_BASE_POOL_H
#define HX_BASE_POOL_H

#include "base/status.h"

HX_BEGIN_C

/* One thread gives a pool its jobs at a time, and a job starts no other on the same pool. */
typedef struct hx_pool hx_pool;

/* `threads` includes the caller's own; 0 takes hx_default_threads(). The others are placed by
 * hx_settle_thread. */
HX_INTERNAL hx_status hx_pool_create(int32_t threads, hx_pool **pool);
HX_INTERNAL void hx_pool_destroy(hx_pool *pool);

int32_t hx_pool_threads(const hx_pool *pool);

/* Tasks that run at the same time get different values of `thread`, below hx_pool_threads(). */
typedef void hx_task(void *context, int64_t index, int32_t thread);

/* Runs tasks 0 to count - 1, handing them out in order to whichever thread is free. It waits for
 * the tasks and not for the threads, so one that finds no free core holds nobody up. */
HX_INTERNAL void hx_pool_for(hx_pool *pool, int64_t count, hx_task *task, void *context);

/* Tasks that prepare, and tasks that need all of those to have ended. */
typedef struct hx_phases {
    int64_t first_count; /* at least 1 */
    hx_task *first;
    int64_t second_count;
    hx_task *second;
    /* Short work, such as prefetching, for a thread whose second task has to wait. It is called
     * with `turn` 0, 1, ... until the task can start or it returns false. */
    bool (*meanwhile)(void *context, int64_t index, int64_t turn);
} hx_phases;

/* As hx_pool_for on each phase in turn, but in one job, so that a thread knows its second task
 * before that can start. */
void hx_pool_for_phases(hx_pool *pool, const hx_phases *phases, void *context);

/* Calls `function` once for each member of a team as large as the pool. A barrier needs every
 * thread to get a core, so prefer hx_pool_for where it will do. */
void hx_pool_run(hx_pool *pool, void (*function)(void *context, const hx_team *team),
                 void *context);

HX_END_C

#endif
