/* The inside of a generator. */
#ifndef HX_GENERATE_GENERATOR_H
#define HX_GENERATE_GENERATOR_H

#include <pthread.h>

#include "generate/drafts/speculator.h"
#include "generate/grammar_cache.h"

struct hx_generator {
    /* These never change. */
    const hx_model *model;
    hx_engine_info plan;

    /* Only the thread that is stepping uses these. */
    hx_engine *engine;
    hx_speculator speculator;
    uint32_t *masks; /* one for each draw of a step */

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
