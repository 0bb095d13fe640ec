/* The inside of a generator. */
#ifndef HX_GENERATE_GENERATOR_H
#define HX_GENERATE_GENERATOR_H

#include <pthread.h>

#include "generate/grammar_cache.h"
#include "generate/scheduler.h"
#include "generate/sizing.h"

struct hx_generator {
    /* These never change. */
    const hx_model *model;
    hx_engine *engine; /* only the thread that is stepping uses it */
    hx_engine_info plan;

    hx_grammar_cache grammars;

    /* The lock covers the rest, and all of each request. It is let go while the engine runs. */
    pthread_mutex_t lock;
    pthread_cond_t step_ended;
    bool is_stepping;
    uint64_t steps_ended;
    int64_t cache_room;
    hx_scheduler scheduler;

    /* The job whose prompt is all that the step under way reads, if any. */
    const hx_job *_Atomic prefilling;
};

/* hx_generator_create, from a plan that has been made already. */
hx_status hx_generator_build(const hx_generator_plan *plan, hx_generator **generator);

#endif
